"""Lines, JSON and tables as people save them, with errors that name the file and line."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from asr_train.core.errors import UserError
from asr_train.core.utterance import ANNOTATIONS
from asr_train.storage.paths import DataPath

MAX_LINE_CHARACTERS = 1 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 29
MAX_NESTING = 32
MAX_TITLE_LINES = 20

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE_OR_NUL = re.compile("[\0\ud800-\udfff]")


class Record:
    """One row of a manifest. Its keys are in lower case, and a missing, null or empty value is absent."""

    __slots__ = ("line", "path", "values")

    def __init__(self, values: Any, path: DataPath, line: int | str) -> None:
        self.path = path
        self.line = line
        if not isinstance(values, dict):
            raise self.error(f"expected a JSON object, but found {str(values)[:40]}")
        self.values = {key.lower(): value for key, value in values.items()}
        if len(self.values) < len(values):
            raise self.error("two keys differ only in letter case")

    def error(self, message: str) -> UserError:
        return line_error(self.path, self.line, message)

    def nested(self, values: Any) -> "Record":
        return Record(values, self.path, self.line)

    def text(self, *keys: str) -> str | None:
        """The value of the first of `keys` that the row has, even if it is empty."""
        for key in keys:
            value = self.values.get(key)
            if type(value) is str:
                if not value.isprintable() and _SURROGATE_OR_NUL.search(value):
                    raise self.error(f"'{key}' holds an escape that is not a character")
                return value.strip()
            if type(value) is int:
                return str(value)
            if value is not None:
                raise self.error(f"'{key}' must be text, but is {str(value)[:40]}")
        return None

    def label(self, *keys: str) -> str | None:
        """As `text`, but None for an empty value."""
        return self.text(*keys) or None

    def required(self, *keys: str) -> str:
        value = self.text(*keys)
        if value:
            return value
        raise self.error(f"'{keys[0]}' is missing or empty")

    def number(self, key: str) -> float | None:
        """A finite number that is not negative, or None if the value is absent."""
        value = self.values.get(key)
        if value is None or value == "":
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < 2**53:
            raise self.error(f"'{key}' must be a number, 0 or more, written like 1234.5, but is {str(value)[:40]!r}")
        return number

    def whole(self, key: str) -> int | None:
        number = self.number(key)
        if number is None:
            return None
        if not number.is_integer():
            raise self.error(f"'{key}' must be a whole number, but is {number}")
        return int(number)

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if str(value).lower() not in ("true", "false", "1", "0", "", "none"):
            raise self.error(f"'{key}' must be true or false, but is {str(value)[:40]!r}")
        return str(value).lower() in ("true", "1")

    def annotations(self) -> dict[str, Any]:
        """The optional fields of an `Utterance`, which have the same name in every format."""
        found: dict[str, Any] = {}
        for name, unset in ANNOTATIONS.items():
            if unset is False:
                found[name] = self.flag(name)
            else:
                found[name] = self.label(name)
        return found

    def records(self, key: str) -> list["Record"]:
        entries = self.values.get(key) or []
        if not isinstance(entries, list):
            raise self.error(f"'{key}' must be a list")
        return [self.nested(entry) for entry in entries]


def line_error(path: DataPath, line: int | str, message: str) -> UserError:
    """The error for a place in a file: a line's number, or words such as "row 3"."""
    if isinstance(line, int):
        line = f"line {line}"
    return UserError(f"{path}, {line}: {message}.")


class _Unzipped(gzip.GzipFile):
    """A gzip stream that closes the file under it, as gzip does only for one that it opened itself."""

    def close(self) -> None:
        file = self.fileobj
        super().close()
        if isinstance(file, io.IOBase):
            file.close()


def open_text(path: DataPath) -> TextIO:
    """Opens UTF-8 text, which may be gzipped. Bytes that are not UTF-8 are left for `read_text` to find."""
    try:
        raw = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if raw.peek(2).startswith(b"\x1f\x8b"):
        return io.TextIOWrapper(_Unzipped(fileobj=raw), encoding="utf-8-sig", errors="surrogateescape")
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape")


def read_text(path: DataPath, read: Callable[[int], str], limit: int, line: int) -> str:
    """Calls `read(limit)` and checks its text, which starts on `line`."""
    try:
        text = read(limit)
    except (OSError, EOFError, zlib.error) as error:
        raise line_error(path, line, f"the file is damaged: {error}") from error
    if text.isascii() and "\0" not in text:
        return text
    bad = _SURROGATE_OR_NUL.search(text)
    if bad:
        raise line_error(path, line + text.count("\n", 0, bad.start()), "this is not UTF-8 text. Save it as UTF-8")
    return text


def all_lines(path: DataPath) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        number = 1
        while line := read_text(path, file.readline, MAX_LINE_CHARACTERS + 1, number):
            if len(line) > MAX_LINE_CHARACTERS:
                raise line_error(path, number, f"the line is longer than {MAX_LINE_CHARACTERS:,} characters")
            yield number, line.removeprefix("\ufeff")  # joining files leaves their BOMs inside
            number += 1


def lines(path: DataPath) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in all_lines(path):
        stripped = line.strip()
        if stripped:
            yield number, stripped


def keyed_lines(path: DataPath) -> dict[str, tuple[int, str]]:
    """Rows of `ID value`, split at the first run of spaces or tabs: each ID's line number and value."""
    rows: dict[str, tuple[int, str]] = {}
    for number, line in lines(path):
        key, *value = line.split(maxsplit=1)
        if key in rows:
            raise line_error(path, number, f"duplicate ID '{key}', which is also on line {rows[key][0]}")
        rows[key] = number, "".join(value)
    return rows


def parse_json(text: str, path: DataPath, line: int) -> Any:
    if text.count("{") + text.count("[") > MAX_NESTING and _is_nested_too_deep(text):
        raise line_error(path, line, f"the JSON is nested more than {MAX_NESTING} deep")
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise line_error(path, line + error.lineno - 1, f"broken JSON ({error.msg}, column {error.colno})") from error
    except ValueError as error:
        raise line_error(path, line, str(error)) from error


def _is_nested_too_deep(text: str) -> bool:
    depth = 0
    for bracket in re.finditer(r"[\[\]{}]", _JSON_STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_NESTING:
            return True
    return False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"duplicate key '{key}'")
            seen.add(key)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def json_lines(path: DataPath) -> Iterator[Record]:
    return (Record(parse_json(line, path, number), path, number) for number, line in lines(path))


def json_document(path: DataPath) -> Any:
    with open_text(path) as file:
        text = read_text(path, file.read, MAX_DOCUMENT_CHARACTERS + 1, 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"{path} is one JSON value of over {MAX_DOCUMENT_CHARACTERS:,} characters. Use JSON lines.")
    return parse_json(text, path, 1)


def column_name(written: str) -> str:
    return re.sub(r"[\s-]+", "_", written.strip().strip('"').strip().lower())


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def possible_headers(path: DataPath) -> Iterator[Header]:
    """Each of the first lines, split at each separator."""
    for number, line in islice(lines(path), MAX_TITLE_LINES):
        for separator in "\t,;|":
            yield Header(number, separator, list(map(column_name, line.split(separator))))


def find_header(path: DataPath, wanted: Collection[str]) -> Header | None:
    """The first header that has all the `wanted` columns."""
    return next((header for header in possible_headers(path) if set(wanted) <= set(header.names)), None)


def table(path: DataPath, wanted: Collection[str], quotes_with_tabs: bool = True) -> Iterator[Record]:
    """The rows under the header. Every cell stays text."""
    header = find_header(path, wanted)
    if header is None:
        raise UserError(f"{path} has no header with the columns {', '.join(wanted)}.")
    start, separator, names = header
    rest = (line for _, line in islice(all_lines(path), start - 1, None))
    first = next(rest)
    # Stripping hid the empty columns at the left of the header.
    indent = first.removesuffix(first.lstrip())
    names = [""] * indent.count(separator) + names
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    if repeated:
        raise line_error(path, start, f"there are two columns named '{repeated[0]}'")
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    quoted = separator != "\t" or quotes_with_tabs or first.lstrip().startswith('"')
    reader = csv.reader(
        chain([first], rest),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    columns = max(place for place, name in enumerate(names) if name) + 1
    line = start
    try:
        for cells in reader:
            filled = [place for place, cell in enumerate(cells) if cell.strip()]
            is_header = line == start or separator.join(cells) == first.rstrip("\n")  # joined files repeat it
            if filled and not is_header:
                if filled[-1] >= len(names) or (len(cells) < columns and quoted):
                    message = f"the row has {len(cells)} cells and the header {columns}"
                    raise line_error(path, line, f"{message}. A cell that holds {separator!r} needs quotes")
                yield Record(dict(zip(names, cells, strict=False)), path, line)
            line = start + reader.line_num
    except csv.Error as error:
        raise line_error(path, line, f"broken quoting ({error})") from error
