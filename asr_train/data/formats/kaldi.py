"""A Kaldi data folder: wav.scp and text, optionally segments, utt2spk, utt2lang and utt2dur."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.source import DataSource, Format, segment_length
from asr_train.data.formats.text_files import Record, keyed_lines, line_error
from asr_train.storage.paths import DataPath, bytes_at

_IN_AN_ARK = re.compile(r"(.+\.ark):(\d{1,18})")
_TO_THE_END = re.compile(r"-1(\.0*)?")
_SIDES = {"A": 0, "B": 1}


class _Segment(NamedTuple):
    recording: str
    start: float = 0.0
    length: float | None = None
    channel: int | None = None


class _Table:
    """One file of the folder, with rows of `ID value`. A file that is absent has none."""

    def __init__(self, path: DataPath, is_needed: bool = False) -> None:
        self.path = path
        self.exists = is_needed or path.exists()
        self.rows = keyed_lines(path) if self.exists else {}

    def value(self, key: str) -> str | None:
        if key not in self.rows:
            return None
        _, value = self.rows[key]
        return value

    def record(self, key: str, name: str) -> Record:
        """A row whose value goes by `name` in messages."""
        line, value = self.rows[key]
        return Record({name: value}, self.path, line)


def recognises(source: DataSource) -> bool:
    return (source.path / "wav.scp").is_file() or source.path.suffix == ".scp"


def read(source: DataSource) -> Iterator[Utterance]:
    scp = source.path
    if scp.is_dir():
        scp = scp / "wav.scp"
    recordings = _Table(source.watch(scp), is_needed=True)
    texts = _companion(source, scp, "text")
    segments = _companion(source, scp, "segments")
    speakers = _companion(source, scp, "utt2spk")
    languages = _companion(source, scp, "utt2lang")
    durations = _companion(source, scp, "utt2dur")
    listing = segments if segments.exists else recordings
    for key, (line, _) in texts.rows.items():
        if key not in listing.rows:
            raise line_error(
                texts.path, line, f"'{key}' has no audio in {listing.path.name}. Add it or remove this line"
            )
    for key, (line, value) in listing.rows.items():
        segment = _Segment(key)
        if segments.exists:
            segment = _segment(Record({}, segments.path, line), value)
            if segment.recording not in recordings.rows:
                raise line_error(segments.path, line, f"the recording '{segment.recording}' is not in {scp.name}")
        stated = segment.length
        if key in durations.rows:
            stated = durations.record(key, "duration").number("duration")
        recording = _audio(source, recordings.record(segment.recording, "audio"))
        audio = recording._replace(start=segment.start, duration=segment.length, channel=segment.channel)
        yield Utterance(key, audio, texts.value(key), speakers.value(key), languages.value(key), stated_duration=stated)


def _companion(source: DataSource, scp: DataPath, name: str) -> _Table:
    """A file that goes with the wav.scp. FunASR keeps train_text.txt beside train_wav.scp."""
    if scp.name.endswith("wav.scp"):
        name = scp.name.removesuffix("wav.scp") + name
    plain = source.watch(source.folder / name)
    with_suffix = source.watch(source.folder / f"{name}.txt")
    if with_suffix.exists() and not plain.exists():
        return _Table(with_suffix)
    return _Table(plain)


def _segment(place: Record, value: str) -> _Segment:
    cells = value.split()
    if len(cells) not in (3, 4):
        raise place.error("expected: utterance, recording, start, end, and perhaps a channel")
    fields: dict[str, str | int] = {"start": cells[1]}
    if not _TO_THE_END.fullmatch(cells[2]):
        fields["end"] = cells[2]
    if len(cells) == 4:
        fields["channel"] = _SIDES.get(cells[3].upper(), cells[3])
    record = place.nested(fields)
    start = record.number("start") or 0.0
    length = segment_length(record, start, record.number("end"))
    return _Segment(cells[0], start, length, record.whole("channel"))


def _audio(source: DataSource, entry: Record) -> AudioRef:
    written = entry.required("audio")
    found = _IN_AN_ARK.fullmatch(written)
    if source.options.text_only or not found:
        return source.audio(entry, written)
    audio = source.audio(entry, found[1])
    offset = int(found[2])
    try:
        header = bytes_at(source.watch(source.path_of(audio.path)), offset, 16)
    except OSError:
        return audio  # the index reports it
    if header.startswith(b"RIFF"):
        return audio._replace(offset=offset, size=8 + int.from_bytes(header[4:8], "little"))
    if header.startswith(b"AUDIO") and len(header) == 16:  # as kaldiio and ESPnet write FLAC: its size comes first
        end = 6 + header[5]
        return audio._replace(offset=offset + end, size=int.from_bytes(header[6:end], "little"))
    if header.startswith(b"\0B"):
        raise entry.error(f"{written} holds features, and training needs the audio")
    raise entry.error(f"{written} holds no WAV or FLAC audio")


KALDI = Format(recognises, read)
