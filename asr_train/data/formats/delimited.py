"""Tables of text, separated by tabs, commas, semicolons or bars, with their cells unquoted as they were quoted."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError
from asr_train.data.formats.text_files import MAX_LINE_CHARACTERS, Record, all_lines, column_name, line_error, lines
from asr_train.storage.paths import DataPath

MAX_TITLE_LINES = 20
_MOST_LINES_IN_A_CELL = 100

_CELL = re.compile(r'"(?P<quoted>(?:[^"]++|"")*+)"(?=\t|\Z)|[^\t]*')
_OPEN_CELL = re.compile(r'(?:\A|\t)"(?:[^"]++|"")*+\Z')
_NAMES_AUDIO = re.compile(rf"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\t", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def possible_headers(path: DataPath) -> Iterator[Header]:
    """Each of the first lines, split at each separator."""
    for number, line in islice(lines(path), MAX_TITLE_LINES):
        for separator in "\t,;|":
            yield Header(number, separator, list(map(column_name, line.split(separator))))


def find_header(headers: Iterable[Header], wanted: Collection[str]) -> Header | None:
    """The first header that has all the `wanted` columns."""
    return next((header for header in headers if set(wanted) <= set(header.names)), None)


def table(path: DataPath, wanted: Collection[str]) -> Iterator[Record]:
    """The rows under the header. Every cell stays text."""
    header = find_header(possible_headers(path), wanted)
    if header is None:
        raise UserError(f"{path} has no header with the columns {', '.join(wanted)}.")
    start, separator, _ = header
    rest = islice(all_lines(path), start - 1, None)
    first = next(rest)
    if separator == "\t" and not first[1].lstrip().startswith('"'):
        # A spreadsheet also quotes a cell for its commas. In Common Voice such quotes belong to the sentence.
        marks = '"\t\n' if "client_id" in header.names else '"\t\n,;'
        rows = _loosely_quoted(chain([first], rest), first[1].count("\t"), marks)
    else:
        rows = _quoted(path, chain([first], rest), start, separator)
    _, titles = next(rows)
    names = list(map(column_name, titles))
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    if repeated:
        raise line_error(path, start, f"there are two columns named '{repeated[0]}'")
    columns = max((place for place, name in enumerate(names) if name), default=0) + 1
    fewest = 1 if separator == "\t" else columns  # editors strip the tabs at the end of a line
    for line, cells in rows:
        if cells == titles or not "".join(cells).strip():  # joined files repeat the header
            continue
        if len(cells) < fewest or "".join(cells[len(names) :]).strip():
            message = f"the row has {len(cells)} cells and the header {columns}"
            raise line_error(path, line, f"{message}. A cell that holds {separator!r} needs quotes")
        values = dict(zip(names, cells, strict=False))
        values.pop("", None)
        yield Record(values, path, line)


def _quoted(path: DataPath, numbered: Iterator[tuple[int, str]], start: int, separator: str) -> Rows:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader((line for _, line in numbered), delimiter=separator, skipinitialspace=True, strict=True)
    line = start
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise line_error(path, line, f"broken quoting ({error})") from error


def _loosely_quoted(numbered: Iterator[tuple[int, str]], tabs: int, marks: str) -> Rows:
    """Rows between tabs, whose writer may or may not quote. A cell was quoted if it holds one of the `marks`."""
    ahead: list[tuple[int, str]] = []  # lines that were read in search of a closing quote
    while True:
        entry = ahead.pop(0) if ahead else next(numbered, None)
        if entry is None:
            return
        number, line = entry
        line = line.rstrip("\n")
        if '"' not in line:
            yield number, line.split("\t")
            continue
        if _OPEN_CELL.search(line):
            ahead += islice(numbered, _MOST_LINES_IN_A_CELL - len(ahead))
            count = _lines_that_close(line, [text for _, text in ahead], tabs)
            line = "".join([f"{line}\n", *(text for _, text in ahead[:count])]).rstrip("\n")
            del ahead[:count]
        yield number, _cells(line, marks)


def _lines_that_close(line: str, following: list[str], tabs: int) -> int:
    """How many lines belong to a row whose quote is still open. None do if they are rows by themselves."""
    if all(each.count("\t") >= tabs or _NAMES_AUDIO.search(each) for each in [line, *following[:1]]):
        return 0
    for count, text in enumerate(following, 1):
        line += "\n" + text.rstrip("\n")
        if '"' in text and not _OPEN_CELL.search(line):
            cells = list(_matches(line))
            is_a_row = len(cells) == tabs + 1 and all(each["quoted"] or "\n" not in each[0] for each in cells)
            return count if is_a_row else 0
    return 0


def _cells(row: str, marks: str) -> list[str]:
    cells = []
    found = list(_matches(row))
    quotes_all = any(_NAMES_AUDIO.search(f"{cell['quoted']}\t") for cell in found)
    for cell in found:
        quoted = cell["quoted"]
        if quoted is not None and (quotes_all or not quoted or any(mark in quoted for mark in marks)):
            cells.append(quoted.replace('""', '"'))
        else:
            cells.append(cell[0])
    return cells


def _matches(row: str) -> Iterator[re.Match[str]]:
    place = 0
    while place <= len(row):
        cell = _CELL.match(row, place)
        assert cell  # since it may be empty
        yield cell
        place = cell.end() + 1
