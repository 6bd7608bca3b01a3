"""Lhotse's cuts, its Shar, and recordings with their supervisions. Each supervision is an utterance."""

import re
from collections.abc import Iterator
from typing import Any

from asr_train.core.errors import UserError, counted, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import layouts
from asr_train.data.formats.roles import Layout
from asr_train.data.formats.rows import RowReader, flattened
from asr_train.data.formats.source import DataSource, Format, require_plausible_changes
from asr_train.data.formats.splits import chosen_split, require_no_gap
from asr_train.data.formats.text_files import Record
from asr_train.storage.paths import DataPath, MemberFinder, tar_member_finder

_WRITE_AUDIO = "Write the audio with CutSet.save_audios() and use the cuts that it returns"
_SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(?:\.gz)?")
_SUPERVISIONS = re.compile(r"(?:.*[_.-])?supervisions[_.-]?(.*?)\.?jsonl?(?:\.gz)?")
_FIELDS = Layout({"id": ("id",), "audio": (), "text": ("text",)}, is_cut=True)  # of a supervision, and `custom`
_OF_A_SUPERVISION = ("id", "text", "speaker", "language", "gender")
_ROUNDING = 2e-3  # seconds


def recognises(source: DataSource) -> bool:
    if source.path.is_dir():
        return bool(_shar_cuts(source) or _supervisions_by_split(source))
    if not source.json_keys.isdisjoint({"supervisions", "tracks"}):
        return True
    return not source.json_keys.isdisjoint({"sources", "recording_id"}) and not layouts.COLUMNS.recognises(source)


def read(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        if not recognises(source):
            raise UserError(f"{source.path} holds neither Shar nor supervisions. Name the file of cuts.")
        shards = _shar_cuts(source)
        require_no_gap(shards)
        if shards:
            yield from _each_once(source, [source.at(path) for path in shards])
        else:
            yield from read(source.at(chosen_split(source, _supervisions_by_split(source))))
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
        yield from _each_once(source, [source])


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
    reader = RowReader(recordings, _FIELDS)
    records = supervisions.json_records() if supervisions else ()
    for supervision in records:
        key = supervision.required("recording_id")
        if key not in by_id:
            raise supervision.error(f"the recording '{key}' is not in {recordings.path.name}")
        unsupervised.pop(key, None)
        yield _utterance(reader, supervision.nested({}), supervision, by_id[key], None)
    for key, recording in unsupervised.items():
        audio = _audio(recordings, recording, recording.values.get("channel_ids"), None)
        yield Utterance(key, audio, stated_duration=recording.number("duration"))


def _each_once(source: DataSource, files: list[DataSource]) -> Iterator[Utterance]:
    """Trimming and windowing leave a supervision in every cut that it touches, so it is taken from the first.

    A Shar holds only each cut's own audio, so there it is taken from the first that holds all of it.
    """
    seen = set()
    incomplete: dict[int, str] = {}  # the IDs, by the same hash
    for file in files:
        for utterance, is_whole in _cuts(file):
            key = hash((utterance.id, utterance.text, round(utterance.audio.duration or 0, 2)))
            if key in seen:
                continue
            if is_whole:
                seen.add(key)
                incomplete.pop(key, None)
                yield utterance
            else:
                incomplete[key] = utterance.id
    if incomplete:
        source.note(
            f"{source.path}: left out {counted(len(incomplete), 'supervision')} of which no cut holds all audio: "
            f"{some(list(incomplete.values()))}. trim_to_supervisions() keeps each whole."
        )


def _cuts(source: DataSource) -> Iterator[tuple[Utterance, bool]]:
    """Each utterance, and whether all of its audio is at hand."""
    reader = RowReader(source, _FIELDS)
    find_in_shar: MemberFinder | None = None
    for cut in (each for entry in source.json_records() for each in _plain_cuts(entry)):
        recording = cut.nested(cut.values["recording"])
        held = None
        if any(each.label("type") == "shar" for each in recording.records("sources")):
            find_in_shar = find_in_shar or _shar_finder(source, cut)
            held = find_in_shar(cut.required("id"))
            if held is None:
                raise cut.error(f"the tar file of these cuts has no audio for '{cut.required('id')}'")
        supervisions = cut.records("supervisions")
        start = cut.number("start") or 0.0
        duration = cut.number("duration")
        if not supervisions:
            audio = _audio(source, recording, cut.values.get("channel"), held)._replace(start=start, duration=duration)
            yield Utterance(cut.required("id"), audio, stated_duration=duration), True
        for supervision in supervisions:
            begins = start + _offset(supervision)
            ends = begins + (supervision.number("duration") or 0)
            last = recording.number("duration") or ends
            is_whole = begins > -_ROUNDING and (not held or ends < last + _ROUNDING)
            yield _utterance(reader, cut, supervision, recording, held), is_whole


def _plain_cuts(cut: Record) -> Iterator[Record]:
    """The cut itself, or those that were padded or put one after another to make it."""
    kind = cut.label("type")
    if kind == "MixedCut":
        end = 0.0
        for track in sorted(cut.records("tracks"), key=lambda track: track.number("offset") or 0):
            inner = cut.nested({"type": track.label("type")} | cut.nested(track.values.get("cut")).values)
            if inner.label("type") == "PaddingCut":
                continue
            offset = track.number("offset") or 0
            if offset < end - _ROUNDING or track.values.get("snr") is not None:
                raise cut.error(f"this MixedCut adds sounds together, and has no audio file of its own. {_WRITE_AUDIO}")
            end = offset + (inner.number("duration") or 0)
            yield from _plain_cuts(inner)
    elif kind == "PaddingCut":
        raise cut.error(f"a PaddingCut has no audio file of its own. {_WRITE_AUDIO}")
    elif not cut.values.get("recording"):
        raise cut.error("the cut has features but no recording, and training needs the audio")
    else:
        yield cut


def _offset(supervision: Record) -> float:
    """Its start within its cut, which is negative if it begins before that."""
    offset = supervision.values.get("start", 0)
    if not isinstance(offset, int | float) or not abs(offset) < 2**53:
        raise supervision.error(f"the start of the supervision '{supervision.required('id')}' is no number")
    return offset


def _shar_finder(source: DataSource, cut: Record) -> MemberFinder:
    """A function that finds a cut's audio by its ID."""
    name = _SHAR_CUTS.fullmatch(source.path.name)
    number = name[1] if name else ""
    tar = (source.root or source.folder) / f"recording{number}.tar"
    if not source.watch(tar).is_file():
        raise cut.error(f"the audio of these Shar cuts should be in {tar}, which is missing")
    return tar_member_finder(tar)


def _utterance(
    reader: RowReader, cut: Record, supervision: Record, recording: Record, held: AudioRef | None
) -> Utterance:
    """A supervision's text covers all of it, so it gets the recording's audio even beyond its cut."""
    start = (cut.number("start") or 0.0) + _offset(supervision)
    length = supervision.number("duration")
    audio = _audio(reader.source, recording, supervision.values.get("channel", cut.values.get("channel")), held)
    fields = {key: supervision.values[key] for key in _OF_A_SUPERVISION if supervision.values.get(key) is not None}
    custom = (
        cut.nested(cut.values.get("custom") or {}).values | cut.nested(supervision.values.get("custom") or {}).values
    )
    plain = {key: value for key, value in custom.items() if not isinstance(value, dict)}  # others describe arrays
    row = flattened(cut.nested(plain | fields | {"duration": length}))
    return reader.utterance(row, audio._replace(start=max(0.0, start), duration=length), supervision.required("id"))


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
