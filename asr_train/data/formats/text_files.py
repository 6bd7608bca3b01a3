"""Lines and JSON as people save them, with errors that name the file and line."""

import codecs
import gzip
import io
import json
import logging
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TextIO

from bs4.dammit import UnicodeDammit

from asr_train.core.errors import UserError
from asr_train.storage.paths import DataPath

MAX_LINE_CHARACTERS = 1 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 29
MAX_NESTING = 32
_SAMPLE_BYTES = 1 << 18  # which show the encoding

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_WHOLE_CHARACTERS = re.compile(rb"\A(?:..)*.[\x00-\x7f]", re.DOTALL)  # in UTF-8 and in UTF-16
# Another script, or UTF-8 with a damaged byte.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\xc0-\xff]{3}|[\xc2-\xc5\xd0\xd1][\x80-\xbf]|\xe2\x80|\A\xef\xbb")
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}\Z)\d+,\d+")  # 1,500 may be a thousand and a half
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d{1,4}):([0-5]\d(?:[.,]\d{1,9})?)")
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
            if type(value) is float and value.is_integer():  # pandas makes floats of a column with gaps
                return str(int(value))
            if value is not None and value == value:  # and writes NaN in the gaps
                raise self.error(f"'{key}' must be text, but is {str(value)[:40]}")
        return None

    def label(self, *keys: str) -> str | None:
        """As `text`, but None for an empty value."""
        if keys == ("",):  # the column of a role that none has
            return None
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
        if type(value) is str and not value.isascii():
            value = unicodedata.normalize("NFKC", value)  # for the wide digits of East Asian keyboards
        if type(value) is str and _DECIMAL_COMMA.fullmatch(value.strip()):
            value = value.replace(",", ".")
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not 0 <= number < 2**53:
            raise self.error(f"'{key}' must be a number, 0 or more, written like 1234.5, but is {str(value)[:40]!r}")
        return number

    def time(self, key: str) -> float | None:
        """As `number`, but it may also be written as a clock shows it."""
        value = self.values.get(key)
        if type(value) is float:
            if 0 <= value < 2**53:
                return value
            if math.isnan(value):
                return None
        clock = type(value) is str and _CLOCK.fullmatch(value.strip())
        if clock:
            hours, minutes, seconds = clock.groups("0")
            return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
        return self.number(key)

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
    """Opens text, which may be gzipped. Bytes that do not fit its encoding are left for `read_text` to find."""
    try:
        raw: Any = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if raw.peek(2).startswith(b"\x1f\x8b"):
        raw = _Unzipped(fileobj=raw)
    try:
        sample = raw.read(_SAMPLE_BYTES)
        raw.seek(0)
    except (OSError, EOFError, zlib.error) as error:
        raise line_error(path, 1, f"the file is damaged: {error}") from error
    if len(sample) == _SAMPLE_BYTES:
        sample = b"".join(_WHOLE_CHARACTERS.findall(sample)[:1])
    return io.TextIOWrapper(raw, encoding=encoding_of(sample, path), errors="surrogateescape")


def encoding_of(data: bytes, path: DataPath) -> str:
    """What a byte-order mark says, or else UTF-8, or else Windows-1252."""
    if data.isascii() or data == codecs.BOM_UTF8:
        return "utf-8"
    encoding = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).original_encoding or ""
    if encoding.startswith("utf"):
        return encoding
    if encoding != "windows-1252" or _NOT_WESTERN.search(data):
        raise UserError(f"{path} is neither UTF-8, UTF-16 nor Western European text. Save it as UTF-8.")
    example = next(word for word in data.split() if not word.isascii())
    _warn_once(f"{path} is read as Windows-1252, with words such as {example[:40].decode(encoding)!r}.")
    return encoding


_warn_once = lru_cache(maxsize=256)(logging.getLogger(__name__).warning)


def read_text(path: DataPath, read: Callable[[int], str], limit: int, line: int) -> str:
    """Calls `read(limit)` and checks its text, which starts on `line`."""
    try:
        text = read(limit)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise line_error(path, line, f"the file is damaged: {error}") from error
    if text.isascii() and "\0" not in text:
        return text
    text = text.removeprefix("\ufeff")  # at the start of any line, since joining files leaves their marks inside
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
            yield number, line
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


def parse_json(text: str, path: DataPath, line: int | str) -> Any:
    if text.count("{") + text.count("[") > MAX_NESTING and _is_nested_too_deep(text):
        raise line_error(path, line, f"the JSON is nested more than {MAX_NESTING} deep")
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if isinstance(line, int):
            line += error.lineno - 1
        raise line_error(path, line, f"broken JSON ({error.msg}, column {error.colno})") from error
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
    parts: list[str] = []
    line = 1
    with open_text(path) as file:
        while part := read_text(path, file.read, MAX_LINE_CHARACTERS, line):
            if len(parts) * MAX_LINE_CHARACTERS >= MAX_DOCUMENT_CHARACTERS:
                most = f"{MAX_DOCUMENT_CHARACTERS:,}"
                raise UserError(f"{path} is one JSON value of over {most} characters. Use JSON lines.")
            parts.append(part)
            line += part.count("\n")
    return parse_json("".join(parts), path, 1)


def column_name(written: str) -> str:
    return re.sub(r"[\s-]+", "_", written.strip().strip('"').strip().lower())
