"""Lhotse's cuts, its Shar, and recordings with their supervisions. Each supervision is an utterance."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import columns, tar_shard
from asr_train.data.formats.source import Source, checked
from asr_train.data.formats.splits import chosen_split
from asr_train.data.formats.task_fields import with_meaning
from asr_train.data.formats.text_files import Record

_WRITE_AUDIO = "Write the audio with CutSet.save_audios() and use the cuts that it returns"
_SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(?:\.gz)?")
_SUPERVISIONS = re.compile(r"(?:.*[_.-])?supervisions[_.-]?(.*?)\.?jsonl?(?:\.gz)?")
_FACTORS = {"Speed": "speed", "Volume": "gain"}  # each transform's field in an AudioRef


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return bool(_shar_cuts(source) or _supervisions_by_split(source))
    if not source.json_keys.isdisjoint({"supervisions", "tracks"}):
        return True
    return not source.json_keys.isdisjoint({"sources", "recording_id"}) and not columns.recognises(source)


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        if not recognises(source):
            raise UserError(f"{source.path} holds neither Shar nor supervisions. Name the file of cuts.")
        for path in _shar_cuts(source) or [chosen_split(source, _supervisions_by_split(source))]:
            yield from read(source.at(path))
    elif "sources" in source.json_keys:
        yield from _supervised(source, _sibling(source, "recordings", "supervisions"))
    elif "recording_id" in source.json_keys:
        recordings = _sibling(source, "supervisions", "recordings")
        if recordings is None:
            raise UserError(
                f"{source.path} holds Lhotse supervisions. Their recordings must be beside them, in a file that has "
                "'recordings' in its name where this one has 'supervisions'."
            )
        yield from _supervised(recordings, source)
    else:
        yield from _cuts(source)


def _shar_cuts(source: Source) -> list[Path]:
    found = {path: _SHAR_CUTS.fullmatch(path.name) for path in source.path.glob("cuts.*")}
    return sorted(
        path for path, name in found.items() if name and (name[1] or (source.path / "recording.tar").is_file())
    )


def _supervisions_by_split(source: Source) -> dict[str, Path]:
    found = {path: _SUPERVISIONS.fullmatch(path.name) for path in sorted(source.path.glob("*supervisions*"))}
    splits = {name[1] or path.name: path for path, name in found.items() if name}
    is_clear = len(splits) == sum(map(bool, found.values()))  # a folder may hold several corpora
    if is_clear:
        return splits
    return {path.name.partition(".")[0]: path for path, name in found.items() if name}


def _sibling(source: Source, own: str, other: str) -> Source | None:
    path = source.watch(source.path.with_name(source.path.name.replace(own, other)))
    if path != source.path and path.is_file():
        return source.at(path)
    return None


def _supervised(recordings: Source, supervisions: Source | None) -> Iterator[Utterance]:
    by_id = {recording.required("id"): recording for recording in recordings.json_records()}
    unsupervised = dict(by_id)
    for supervision in supervisions.json_records() if supervisions else ():
        key = supervision.required("recording_id")
        if key not in by_id:
            raise supervision.error(f"the recording '{key}' is not in {recordings.path.name}")
        unsupervised.pop(key, None)
        yield _utterance(recordings, supervision.nested({}), supervision, by_id[key], None)
    for key, recording in unsupervised.items():
        audio = _audio(recordings, recording, recording.values.get("channel_ids"), None)
        yield Utterance(key, audio, stated_duration=recording.number("duration"))


def _cuts(source: Source) -> Iterator[Utterance]:
    in_shar: Callable[[str], AudioRef | None] | None = None
    for cut in source.json_records():
        recording = _recording(cut)
        held = None
        if any(each.label("type") == "shar" for each in recording.records("sources")):
            in_shar = _shar_audio(source, cut) if in_shar is None else in_shar
            held = in_shar(cut.required("id"))
            if held is None:
                raise cut.error(f"the tar file of these cuts has no audio for '{cut.required('id')}'")
        supervisions = cut.records("supervisions")
        if not supervisions:
            start = cut.number("start") or 0.0
            duration = cut.number("duration")
            audio = _audio(source, recording, cut.values.get("channel"), held)._replace(start=start, duration=duration)
            yield Utterance(cut.required("id"), audio, stated_duration=duration)
        yield from (_utterance(source, cut, supervision, recording, held) for supervision in supervisions)


def _shar_audio(source: Source, cut: Record) -> Callable[[str], AudioRef | None]:
    """Finds it by the cut's ID."""
    name = _SHAR_CUTS.fullmatch(source.path.name)
    tar = (source.root or source.folder) / f"recording{name[1] if name else ''}.tar"
    if not source.watch(tar).is_file():
        raise cut.error(f"the audio of these Shar cuts should be in {tar}, which is missing")
    return tar_shard.members_of(tar)


def _utterance(source: Source, cut: Record, supervision: Record, recording: Record, held: AudioRef | None) -> Utterance:
    start = cut.number("start") or 0.0
    offset = supervision.values.get("start", 0)
    length = supervision.number("duration")
    # A supervision may begin before its cut. Its text covers all of it, so the recording's audio is used.
    if not isinstance(offset, int | float) or not start + offset > -1e-3:
        raise cut.error(f"the supervision '{supervision.required('id')}' starts outside its recording")
    audio = _audio(source, recording, supervision.values.get("channel", cut.values.get("channel")), held)
    utterance = Utterance(
        supervision.required("id"),
        audio._replace(start=max(0.0, start + offset), duration=length),
        supervision.text("text"),
        supervision.label("speaker"),
        supervision.label("language"),
        stated_duration=length,
    )
    custom = [cut.nested(each.values.get("custom") or {}).values for each in (cut, supervision)]
    return with_meaning(source, cut.nested(custom[0] | custom[1]), utterance)


def _recording(cut: Record) -> Record:
    kind = cut.label("type")
    if kind in ("MixedCut", "PaddingCut"):
        raise cut.error(f"a {kind} has no audio file of its own. {_WRITE_AUDIO}")
    if not cut.values.get("recording"):
        raise cut.error("the cut has features but no recording, and training needs the audio")
    return cut.nested(cut.values["recording"])


def _audio(source: Source, recording: Record, channels: Any, held: AudioRef | None) -> AudioRef:
    """The whole recording. `held` is its member of a Shar."""
    wanted = channels if isinstance(channels, list) else [channels or 0]
    for entry in recording.records("sources"):
        own = entry.values.get("channels")
        if isinstance(own, list) and (wanted == own or (len(wanted) == 1 and wanted[0] in own)):
            kind = entry.required("type")
            if not held and kind not in ("file", "command", "url"):
                raise recording.error(f"audio of type '{kind}' cannot be read. {_WRITE_AUDIO}")
            audio = held or source.audio(recording, entry.required("source") + " |" * (kind == "command"))
            return _transformed(audio if wanted == own else audio._replace(channel=own.index(wanted[0])), recording)
    raise recording.error(f"the channels {wanted} are neither one channel nor one whole file. {_WRITE_AUDIO}")


def _transformed(audio: AudioRef, recording: Record) -> AudioRef:
    for transform in recording.records("transforms"):
        name = transform.required("name")
        if name == "Resample":  # all audio is resampled to 16 kHz anyway
            continue
        if name not in _FACTORS:
            raise recording.error(f"the recording has the transform {name}, which is not applied. {_WRITE_AUDIO}")
        factor = transform.nested(transform.values.get("kwargs") or {}).number("factor") or 0
        audio = audio._replace(**{_FACTORS[name]: getattr(audio, _FACTORS[name]) * factor})
    return checked(audio, recording)
