"""Rows of ID|text without a header, as in LJSpeech and the corpora that copy it. The last cell is the text."""

import csv
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.data.formats import columns, text_files
from asr_train.data.formats.source import Source

_AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips", "")
_ROWS_TO_JUDGE = 100


def recognises(source: Source) -> bool:
    source = _listing(source)
    if not source.path.is_file() or source.json_keys or not (separator := _separator(source)):
        return False
    if columns.first_names(source):
        return False
    cells = next(filter(_is_a_row, (line.split(separator) for _, line in text_files.lines(source.path))))
    return (separator == "|" and _has_the_name(source.path)) or _place(source, cells[0].strip(' "')) is not None


def read(source: Source) -> Iterator[Utterance]:
    source = _listing(source)
    place = None
    width = 0
    _require_text_last(source, separator := _separator(source) or "|")
    for number, cells in _rows(source, separator):
        record = text_files.Record({"audio": cells[0]}, source.path, number)
        width = width or max(count for count, cell in enumerate(cells, 1) if cell)
        if len(cells) < width or any(cells[width:]):
            raise record.error(f"the row has {len(cells)} cells, and the first row {width}")
        if width > 3:
            raise record.error("without a header, a row must have 2 or 3 cells. Add one, such as audio|text|speaker")
        place = place or _place(source, record.required("audio"))
        folder, suffix = place or ("wavs/", ".wav")
        written = folder + record.required("audio") + suffix
        yield Utterance(source.name_for(written), source.audio(record, written), cells[width - 1])


def _require_text_last(source: Source, separator: str) -> None:
    """Some write the speaker before the text, and some after it."""
    rows = [cells for _, cells in islice(_rows(source, separator), _ROWS_TO_JUDGE) if len(cells) == 3 and cells[2]]
    middle, last = ([cells[place] for cells in rows] for place in (1, 2))
    is_a_label = len(set(last)) < len(set(middle)) or "".join(last).isdigit()
    if is_a_label and len("".join(last)) < len("".join(middle)) / 2:
        raise UserError(
            f"In {source.path}, the last cell, such as '{last[0][:40]}', seems to be a speaker and not the text. "
            f"Add a header, such as {separator.join(('audio', 'text', 'speaker'))}."
        )


def _separator(source: Source) -> str | None:
    """A spreadsheet may have put another in place of the bar."""
    lines = [line for _, line in islice(text_files.lines(source.path), text_files.MAX_TITLE_LINES)]
    possible = "|\t;," if _has_the_name(source.path) else "|"
    return next((each for each in possible if any(_is_a_row(line.split(each)) for line in lines)), None)


def _rows(source: Source, separator: str) -> Iterator[tuple[int, list[str]]]:
    """From the first with a name and a text. Between bars, LJSpeech's own quotes are ordinary characters."""
    lines = text_files.all_lines(source.path)
    for number, line in dropwhile(lambda each: not _is_a_row(each[1].split(separator)), lines):
        is_quoted = line.startswith('"') or separator in ",;"
        try:
            (cells,) = csv.reader(
                [line], delimiter=separator, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE, strict=True
            )
        except csv.Error as error:
            raise text_files.line_error(source.path, number, f"broken quoting ({error})") from error
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield number, cells


def _is_a_row(cells: list[str]) -> bool:
    return sum(bool(cell.strip(' "\t\n')) for cell in cells) > 1


def _has_the_name(path: Path) -> bool:
    return path.name.lower() == "metadata.csv"


def _listing(source: Source) -> Source:
    found = [path for path in source.path.iterdir() if _has_the_name(path)] if source.path.is_dir() else []
    if found:
        return source.at(found[0])
    return source


def _place(source: Source, name: str) -> tuple[str, str] | None:
    """What comes before and after a name in the path of its audio."""
    root = source.root or source.folder
    if Path(name).suffix.lower() in source.options.audio_suffixes:
        folders = (f"{each}/" for each in _AUDIO_FOLDERS if each and (root / each / name).is_file())
        return "" if "/" in name else next(folders, ""), ""
    places = ((f"{each}/" * bool(each), suffix) for each in _AUDIO_FOLDERS for suffix in (".wav", ".flac", ".mp3"))
    return next((each for each in places if len(name) < 200 and (root / f"{each[0]}{name}{each[1]}").is_file()), None)
