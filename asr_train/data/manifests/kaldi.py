"""A Kaldi data folder: wav.scp and text, optionally segments, utt2spk, utt2lang and utt2dur."""

import re
from collections.abc import Iterator
from pathlib import Path

from asr_train.core.utterance import Utterance
from asr_train.data.manifests.source import Source, segment_length
from asr_train.data.manifests.text_files import Record, keyed_lines, line_error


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
        recording, start, length = key, None, None
        if segments:
            recording, start, length = _segment(Record({}, listing, line), value)
            if recording not in recordings:
                raise line_error(listing, line, f"the recording '{recording}' is not in {scp.name}")
        entry = Record({"audio": recordings[recording][1]}, scp, recordings[recording][0])
        stated = length
        if key in durations:
            stated = Record({"duration": durations[key][1]}, paths["utt2dur"], durations[key][0]).number("duration")
        text, speaker, language = (table[key][1] if key in table else None for table in (texts, speakers, languages))
        audio = source.audio(entry, entry.required("audio"), start, length)
        yield Utterance(key, audio, text, speaker, language, stated_duration=stated)


def _companion(source: Source, name: str) -> Path:
    plain, with_suffix = source.watch(source.folder / name), source.watch(source.folder / f"{name}.txt")
    return with_suffix if with_suffix.exists() and not plain.exists() else plain


def _segment(place: Record, value: str) -> tuple[str, float | None, float | None]:
    cells = value.split()
    if len(cells) != 3:
        raise place.error("expected: utterance, recording, start, end")
    to_the_end = re.fullmatch(r"-1(\.0*)?", cells[2])
    record = place.nested({"start": cells[1], "end": None if to_the_end else cells[2]})
    start = record.number("start")
    return cells[0], start, segment_length(record, start, record.number("end"))
