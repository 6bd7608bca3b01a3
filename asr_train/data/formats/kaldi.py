"""A Kaldi data folder: wav.scp and text, optionally segments, utt2spk, utt2lang and utt2dur."""

import re
from collections.abc import Iterator
from pathlib import Path

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.remote_path import bytes_at
from asr_train.data.formats.source import Source, segment_length
from asr_train.data.formats.text_files import Record, keyed_lines, line_error

_IN_AN_ARK = re.compile(r"(.+\.ark):(\d{1,18})")


def recognises(source: Source) -> bool:
    return (source.path / "wav.scp").is_file() or source.path.suffix == ".scp"


def read(source: Source) -> Iterator[Utterance]:
    scp = source.path / "wav.scp" if source.path.is_dir() else source.path
    # FunASR keeps train_wav.scp beside train_text.txt.
    prefix = scp.name.removesuffix("wav.scp") if scp.name.endswith("wav.scp") else ""
    names = ("text", "segments", "utt2spk", "utt2lang", "utt2dur")
    paths = {name: _companion(source, prefix + name) for name in names}
    recordings = keyed_lines(source.watch(scp))
    texts, segments, speakers, languages, durations = (
        keyed_lines(path) if path.exists() else {} for path in paths.values()
    )
    listing, entries = (paths["segments"], segments) if paths["segments"].exists() else (scp, recordings)
    for key, (line, _) in texts.items():
        if key not in entries:
            raise line_error(paths["text"], line, f"'{key}' has no audio in {listing.name}. Add it or remove this line")
    for key, (line, value) in entries.items():
        recording = key
        start = None
        length = None
        channel = None
        if segments:
            recording, start, length, channel = _segment(Record({}, listing, line), value)
            if recording not in recordings:
                raise line_error(listing, line, f"the recording '{recording}' is not in {scp.name}")
        entry = Record({"audio": recordings[recording][1]}, scp, recordings[recording][0])
        stated = length
        if key in durations:
            stated = Record({"duration": durations[key][1]}, paths["utt2dur"], durations[key][0]).number("duration")
        text, speaker, language = (table[key][1] if key in table else None for table in (texts, speakers, languages))
        audio = _audio(source, entry)._replace(start=start or 0.0, duration=length, channel=channel)
        yield Utterance(key, audio, text, speaker, language, stated_duration=stated)


def _companion(source: Source, name: str) -> Path:
    plain = source.watch(source.folder / name)
    with_suffix = source.watch(source.folder / f"{name}.txt")
    if with_suffix.exists() and not plain.exists():
        return with_suffix
    return plain


def _segment(place: Record, value: str) -> tuple[str, float | None, float | None, int | None]:
    cells = value.split()
    if len(cells) not in (3, 4):
        raise place.error("expected: utterance, recording, start, end, and perhaps a channel")
    to_the_end = re.fullmatch(r"-1(\.0*)?", cells[2])
    channel = "".join(cells[3:])
    record = place.nested(
        {
            "start": cells[1],
            "end": None if to_the_end else cells[2],
            "channel": {"A": 0, "B": 1}.get(channel.upper(), channel),
        }
    )
    start = record.number("start")
    return cells[0], start, segment_length(record, start, record.number("end")), record.whole("channel")


def _audio(source: Source, entry: Record) -> AudioRef:
    written = entry.required("audio")
    if source.options.text_only or not (found := _IN_AN_ARK.fullmatch(written)):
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
    what = "features, and training needs the audio" if header.startswith(b"\0B") else "no WAV or FLAC audio"
    raise entry.error(f"{written} holds {what}")
