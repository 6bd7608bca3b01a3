"""Corpora whose text files have no header: LJSpeech and its copies, fairseq's manifests, and LibriSpeech's tree."""

import csv
import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import text_files
from asr_train.data.formats.delimited import MAX_TITLE_LINES
from asr_train.data.formats.rows import first_names
from asr_train.data.formats.source import DataSource, Format, has_audio_suffix
from asr_train.storage.paths import DataPath

_AUDIO_FOLDERS = ("wavs/", "wav/", "audio/", "clips/")
_ROWS_TO_JUDGE = 100
_LONGEST_NAME = 200
_FAIRSEQ_START = re.compile(r"[^\t\n]+\s*\n\s*[^\t\n]+(\.\w+)\t\d+\s*(?:\n|$)")
_LIBRISPEECH_SUFFIX = ".trans.txt"


def _is_ljspeech(source: DataSource) -> bool:
    """Whether the data are rows of ID|text. The last cell is the text."""
    source = _metadata(source)
    if not source.path.is_file() or source.json_keys:
        return False
    separator = _separator(source)
    if not separator or first_names(source):
        return False
    if separator == "|" and _is_metadata(source.path):
        return True
    rows = (line.split(separator) for _, line in text_files.lines(source.path))
    first_row = next(filter(_is_a_row, rows))
    return _path_around(source, first_row[0].strip(' "')) is not None


def _read_ljspeech(source: DataSource) -> Iterator[Utterance]:
    source = _metadata(source)
    separator = _separator(source) or "|"
    _require_text_last(source, separator)
    around = None
    width = 0
    for number, cells in _rows(source, separator):
        record = text_files.Record({"audio": cells[0]}, source.path, number)
        width = width or max(count for count, cell in enumerate(cells, 1) if cell)
        if len(cells) < width or any(cells[width:]):
            raise record.error(f"the row has {len(cells)} cells, and the first row {width}")
        if width > 3:
            raise record.error("without a header, a row must have 2 or 3 cells. Add one, such as audio|text|speaker")
        name = record.required("audio")
        around = around or _path_around(source, name)
        folder, suffix = around or ("wavs/", ".wav")
        written = folder + name + suffix
        yield Utterance(source.name_for(written), source.audio(record, written), cells[width - 1])


def _require_text_last(source: DataSource, separator: str) -> None:
    """Refuses rows that have the speaker after the text, as some corpora write them."""
    rows = [cells for _, cells in islice(_rows(source, separator), _ROWS_TO_JUDGE) if len(cells) == 3 and cells[2]]
    middle = [cells[1] for cells in rows]
    last = [cells[2] for cells in rows]
    is_a_label = len(set(last)) < len(set(middle)) or "".join(last).isdigit()
    if is_a_label and len("".join(last)) < len("".join(middle)) / 2:
        raise UserError(
            f"In {source.path}, the last cell, such as '{last[0][:40]}', seems to be a speaker and not the text. "
            f"Add a header, such as {separator.join(('audio', 'text', 'speaker'))}."
        )


def _separator(source: DataSource) -> str | None:
    """The mark between cells. In a metadata.csv, a spreadsheet may have put another in place of the bar."""
    lines = [line for _, line in islice(text_files.lines(source.path), MAX_TITLE_LINES)]
    possible = "|\t;," if _is_metadata(source.path) else "|"
    for separator in possible:
        if any(_is_a_row(line.split(separator)) for line in lines):
            return separator
    return None


def _rows(source: DataSource, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, from the first row that has a name and a text."""
    lines = text_files.all_lines(source.path)
    for number, line in dropwhile(lambda each: not _is_a_row(each[1].split(separator)), lines):
        # Between bars, LJSpeech's own quotes are ordinary characters.
        is_quoted = line.startswith('"') or separator in ",;"
        try:
            (cells,) = csv.reader([line], delimiter=separator, quotechar='"' if is_quoted else None, strict=True)
        except csv.Error as error:
            raise text_files.line_error(source.path, number, f"broken quoting ({error})") from error
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield number, cells


def _is_a_row(cells: list[str]) -> bool:
    return sum(bool(cell.strip(' "\t\n')) for cell in cells) > 1


def _is_metadata(path: DataPath) -> bool:
    return path.name.lower() == "metadata.csv"


def _metadata(source: DataSource) -> DataSource:
    """A folder's metadata.csv, if it has one, or else the source itself."""
    if source.path.is_dir():
        for path in source.path.iterdir():
            if _is_metadata(path):
                return source.at(path)
    return source


def _path_around(source: DataSource, name: str) -> tuple[str, str] | None:
    """What comes before and after a row's name in the path of its audio, or None if that is not found."""
    root = source.root or source.folder
    if has_audio_suffix(Path(name)):
        for folder in _AUDIO_FOLDERS:
            if "/" not in name and (root / folder / name).is_file():
                return folder, ""
        return "", ""
    if len(name) >= _LONGEST_NAME:
        return None
    for folder in [*_AUDIO_FOLDERS, ""]:
        for suffix in (".wav", ".flac", ".mp3"):
            if (root / f"{folder}{name}{suffix}").is_file():
                return folder, suffix
    return None


def _is_fairseq(source: DataSource) -> bool:
    """Whether the file has a root folder and then rows of path and frames, as wav2vec's manifests do."""
    found = _FAIRSEQ_START.match(source.head)
    return found is not None and found[1].lower() in AUDIO_SUFFIXES


def _read_fairseq(source: DataSource) -> Iterator[Utterance]:
    lines = text_files.lines(source.path)
    _, root = next(lines, (1, ""))
    rows = list(lines)
    for (number, line), text in zip(rows, _fairseq_texts(source, len(rows)), strict=True):
        path, _, frames = line.partition("\t")
        record = text_files.Record({}, source.path, number)
        if not frames.strip().isdigit() or not has_audio_suffix(Path(path)):
            raise record.error("expected a path, a tab and a number of frames")
        written = path
        if not path.startswith("/"):
            written = f"{root.rstrip('/')}/{path}"
        yield Utterance(source.name_for(path), source.audio(record, written), text)


def _fairseq_texts(source: DataSource, count: int) -> list[str] | list[None]:
    """The transcripts in a .wrd or .ltr file. They have no IDs, so only their number shows that they fit the rows."""
    for suffix in (".wrd", ".ltr"):
        path = source.watch(source.path.with_suffix(suffix))
        if not path.is_file():
            continue
        texts = [line.strip() for _, line in text_files.all_lines(path)]
        if len(texts) != count:
            texts = list(filter(None, texts))
        if len(texts) != count:
            raise UserError(f"{path} has {len(texts)} transcripts, but {source.path.name} has {count} clips.")
        if suffix == ".wrd":
            return texts
        return [letters.replace(" ", "").replace("|", " ").strip() for letters in texts]
    return [None] * count


def _is_librispeech(source: DataSource) -> bool:
    """Whether this is any level of a tree of speaker/chapter/*.flac with *.trans.txt."""
    return any(path.name.endswith(_LIBRISPEECH_SUFFIX) for path in source.files())


def _read_librispeech(source: DataSource) -> Iterator[Utterance]:
    files = list(source.files())
    transcripts = [path for path in files if path.name.endswith(_LIBRISPEECH_SUFFIX)]
    untranscribed = {path for path in files if path.suffix == ".flac"}
    for transcript in transcripts:
        for key, (_, text) in text_files.keyed_lines(source.watch(transcript)).items():
            audio = transcript.parent / f"{key}.flac"
            untranscribed.discard(audio)
            if not audio.exists() and audio.with_suffix(".wav").exists():
                audio = audio.with_suffix(".wav")
            yield Utterance(key, AudioRef(str(audio)), text, _librispeech_speaker(key))
    for path in sorted(untranscribed):
        yield Utterance(path.stem, AudioRef(str(path)), speaker=_librispeech_speaker(path.stem))


def _librispeech_speaker(key: str) -> str:
    return key.partition("-")[0]


LJSPEECH = Format(_is_ljspeech, _read_ljspeech)
FAIRSEQ = Format(_is_fairseq, _read_fairseq)
LIBRISPEECH = Format(_is_librispeech, _read_librispeech)
