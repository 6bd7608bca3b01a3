"""Lhotse's cuts, its Shar, and recordings with their supervisions. Each supervision is an utterance."""

import re
from collections.abc import Iterator
from typing import Any

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import columns
from asr_train.data.formats.roles import with_task_fields
from asr_train.data.formats.source import DataSource, Format, require_plausible_changes
from asr_train.data.formats.splits import chosen_split
from asr_train.data.formats.text_files import Record
from asr_train.storage.paths import DataPath, MemberFinder, tar_member_finder

_WRITE_AUDIO = "Write the audio with CutSet.save_audios() and use the cuts that it returns"
_SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(?:\.gz)?")
_SUPERVISIONS = re.compile(r"(?:.*[_.-])?supervisions[_.-]?(.*?)\.?jsonl?(?:\.gz)?")


def recognises(source: DataSource) -> bool:
    if source.path.is_dir():
        return bool(_shar_cuts(source) or _supervisions_by_split(source))
    if not source.json_keys.isdisjoint({"supervisions", "tracks"}):
        return True
    return not source.json_keys.isdisjoint({"sources", "recording_id"}) and not columns.recognises(source)


def read(source: DataSource) -> Iterator[Utterance]:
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


def _shar_cuts(source: DataSource) -> list[DataPath]:
    cuts = []
    for path in source.path.glob("cuts.*"):
        name = _SHAR_CUTS.fullmatch(path.name)
        if name and (name[1] or (source.path / "recording.tar").is_file()):
            cuts.append(path)
    return sorted(cuts)


def _supervisions_by_split(source: DataSource) -> dict[str, DataPath]:
    splits = {}  # by file
    for path in sorted(source.path.glob("*supervisions*")):
        name = _SUPERVISIONS.fullmatch(path.name)
        if name:
            splits[path] = name[1] or path.name
    if len(set(splits.values())) < len(splits):  # the folder holds several corpora
        return {path.name.partition(".")[0]: path for path in splits}
    return {split: path for path, split in splits.items()}


def _sibling(source: DataSource, own: str, other: str) -> DataSource | None:
    path = source.watch(source.path.with_name(source.path.name.replace(own, other)))
    if path != source.path and path.is_file():
        return source.at(path)
    return None


def _supervised(recordings: DataSource, supervisions: DataSource | None) -> Iterator[Utterance]:
    by_id = {recording.required("id"): recording for recording in recordings.json_records()}
    unsupervised = dict(by_id)
    records = supervisions.json_records() if supervisions else ()
    for supervision in records:
        key = supervision.required("recording_id")
        if key not in by_id:
            raise supervision.error(f"the recording '{key}' is not in {recordings.path.name}")
        unsupervised.pop(key, None)
        yield _utterance(recordings, supervision.nested({}), supervision, by_id[key], None)
    for key, recording in unsupervised.items():
        audio = _audio(recordings, recording, recording.values.get("channel_ids"), None)
        yield Utterance(key, audio, stated_duration=recording.number("duration"))


def _cuts(source: DataSource) -> Iterator[Utterance]:
    find_in_shar: MemberFinder | None = None
    for cut in source.json_records():
        recording = _recording(cut)
        held = None
        if any(each.label("type") == "shar" for each in recording.records("sources")):
            find_in_shar = find_in_shar or _shar_finder(source, cut)
            held = find_in_shar(cut.required("id"))
            if held is None:
                raise cut.error(f"the tar file of these cuts has no audio for '{cut.required('id')}'")
        supervisions = cut.records("supervisions")
        if not supervisions:
            start = cut.number("start") or 0.0
            duration = cut.number("duration")
            audio = _audio(source, recording, cut.values.get("channel"), held)._replace(start=start, duration=duration)
            yield Utterance(cut.required("id"), audio, stated_duration=duration)
        for supervision in supervisions:
            yield _utterance(source, cut, supervision, recording, held)


def _shar_finder(source: DataSource, cut: Record) -> MemberFinder:
    """A function that finds a cut's audio by its ID."""
    name = _SHAR_CUTS.fullmatch(source.path.name)
    number = name[1] if name else ""
    tar = (source.root or source.folder) / f"recording{number}.tar"
    if not source.watch(tar).is_file():
        raise cut.error(f"the audio of these Shar cuts should be in {tar}, which is missing")
    return tar_member_finder(tar)


def _utterance(
    source: DataSource, cut: Record, supervision: Record, recording: Record, held: AudioRef | None
) -> Utterance:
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
    of_cut = cut.nested(cut.values.get("custom") or {})
    of_supervision = cut.nested(supervision.values.get("custom") or {})
    return with_task_fields(source, cut.nested(of_cut.values | of_supervision.values), utterance)


def _recording(cut: Record) -> Record:
    kind = cut.label("type")
    if kind in ("MixedCut", "PaddingCut"):
        raise cut.error(f"a {kind} has no audio file of its own. {_WRITE_AUDIO}")
    if not cut.values.get("recording"):
        raise cut.error("the cut has features but no recording, and training needs the audio")
    return cut.nested(cut.values["recording"])


def _audio(source: DataSource, recording: Record, channels: Any, held: AudioRef | None) -> AudioRef:
    """The whole recording. `held` is its member of a Shar."""
    wanted = channels if isinstance(channels, list) else [channels or 0]
    for entry in recording.records("sources"):
        own = entry.values.get("channels")
        if not isinstance(own, list):
            continue
        if wanted == own:
            return _transformed(held or _source_audio(source, recording, entry), recording)
        if len(wanted) == 1 and wanted[0] in own:
            audio = held or _source_audio(source, recording, entry)
            return _transformed(audio._replace(channel=own.index(wanted[0])), recording)
    raise recording.error(f"the channels {wanted} are neither one channel nor one whole file. {_WRITE_AUDIO}")


def _source_audio(source: DataSource, recording: Record, entry: Record) -> AudioRef:
    kind = entry.required("type")
    if kind not in ("file", "command", "url"):
        raise recording.error(f"audio of type '{kind}' cannot be read. {_WRITE_AUDIO}")
    written = entry.required("source")
    if kind == "command":
        written += " |"
    return source.audio(recording, written)


def _transformed(audio: AudioRef, recording: Record) -> AudioRef:
    for transform in recording.records("transforms"):
        name = transform.required("name")
        if name == "Resample":  # all audio is resampled to 16 kHz anyway
            continue
        if name not in ("Speed", "Volume"):
            raise recording.error(f"the recording has the transform {name}, which is not applied. {_WRITE_AUDIO}")
        factor = transform.nested(transform.values.get("kwargs") or {}).number("factor") or 0
        if name == "Speed":
            audio = audio._replace(speed=audio.speed * factor)
        else:
            audio = audio._replace(gain=audio.gain * factor)
    require_plausible_changes(audio, recording)
    return audio


LHOTSE = Format(recognises, read)
