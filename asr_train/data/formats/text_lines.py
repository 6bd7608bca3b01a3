"""A file with a transcript on each line, with or without an ID. A word is never taken for an ID."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from asr_train.core.errors import UserError, some
from asr_train.data.formats import text_files
from asr_train.storage.id_lines import read_id

_NO_WORD = re.compile(r"_|\.(?:wav|flac|mp3|ogg|opus|m4a|sph)$|^\"\S*\\")
_WITH_A_DIGIT = re.compile(r"(?=.*\d)[!-~]+")  # most IDs are so, but so are B12 and 1999
_FIRST_CELL = re.compile(r"\s*\"?([^\s|,;\"]+)\"?(\||[,;](?!\d{3}\b))[^\t]*")  # but not that of 1,000
_MANY_LINES = 5  # so many sentences do not all begin with such a word
_CHOOSE = "Pass --ids if each line begins with an ID, or --no-ids if it is only text."


class TextLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = dict(text_files.all_lines(path))
        self.filled = {number: line for number, line in self.lines.items() if line.strip()}

    @cached_property
    def first_words(self) -> list[str]:
        """Or what else would be the IDs."""
        return [key for key, _ in self.with_ids()]

    @cached_property
    def shows_ids(self) -> bool:
        """Without another file's help: by a tab after them, or by their shape."""
        words = self.first_words
        lines = self.filled.values()
        if not words or self._possible_ids < len(words):
            return False
        if self._is_sclite or all("\t" in line.lstrip() for line in lines) or all(map(_NO_WORD.search, words)):
            return True
        if not any(text for _, text in self.with_ids()):
            return False
        if self._are_numbers:
            is_numbered = {word.lstrip("0") or "0" for word in words} <= set(map(str, range(len(words) + 2)))
            is_regular = is_numbered or len(set(map(len, words))) == 1 or len(words) >= 4 * _MANY_LINES
            return is_regular and len(set(words)) == len(words)
        return len(words) >= _MANY_LINES or len({re.sub(r"\d+", "0", word) for word in words}) == 1

    @property
    def leaves_no_doubt(self) -> bool:
        """That its IDs are IDs."""
        return len(self.filled) >= _MANY_LINES and all(map(_may_be_id, self.first_words)) and not self._are_numbers

    def has_ids(self, known: Collection[str]) -> bool:
        """`known` has the IDs of the files that this one belongs with."""
        if not self.filled:
            return bool(known)
        if self.shows_ids or 2 * sum(word in known for word in self.first_words) > len(self.filled):
            return True
        if 2 * self._possible_ids > len(self.filled):
            raise self._unclear(f"The lines of {self.path}")
        return False

    def require_other_first_words(self, others: Sequence["TextLines"]) -> None:
        """Where no first word is repeated, they may be IDs: if another file has only these, or in another order."""
        places = {word: place for place, word in enumerate(self.first_words)}
        for other in others:
            theirs = other.first_words
            if len(places) < len(self.filled) or not 0 < len(set(theirs)) == len(theirs):
                continue
            has_moved = any(places.get(word, place) != place for place, word in enumerate(theirs))
            if has_moved or places.keys() >= set(theirs):
                raise self._unclear(f"The lines of {self.path} and {other.path}")

    def with_ids(self) -> Iterator[tuple[str, str]]:
        for number, line in self.filled.items():
            key, *texts = self._cells(line)
            if len(texts) > 1:
                message = "there are more than two columns. Add a header that names `id` and `text`"
                raise text_files.line_error(self.path, number, message)
            yield key, "".join(texts)

    def _cells(self, line: str) -> list[str]:
        if self._is_sclite:
            words, _, key = line.strip().removesuffix(")").rpartition("(")
            return [key, words.strip().removeprefix("<s>").removesuffix("</s>")]
        if self._separator:
            csv.field_size_limit(text_files.MAX_LINE_CHARACTERS)
            quote = None if self._separator == "|" else '"'
            return next(csv.reader([line.strip()], delimiter=self._separator, quotechar=quote))
        # Before a tab, as `transcribe` prints it, an ID may hold spaces.
        key, *texts = re.split(r"\t+", line.strip()) if "\t" in line.lstrip() else line.split(None, 1)
        return [read_id(key.strip()), *texts]

    def numbered(self) -> Iterator[tuple[str, str]]:
        """An empty line is an empty transcript."""
        return ((str(number), line.strip()) for number, line in self.lines.items())

    @cached_property
    def _is_sclite(self) -> bool:
        """sclite's `trn` has the words, then the ID in brackets."""
        ends = (re.search(r"\((\S{1,200})\)\s*$", line[-300:]) for line in self.filled.values())
        return all(end and _may_be_id(end[1]) for end in ends)

    @cached_property
    def _separator(self) -> str | None:
        """Of a table without a header, such as LJSpeech's `ID|text`."""
        starts = [start for line in self.filled.values() if (start := _FIRST_CELL.fullmatch(line))]
        keys = {start[1] for start in starts}
        separators = {start[2] for start in starts}
        is_table = len(keys) == len(self.filled) and len(separators) == 1 and all(map(_may_be_id, keys))
        if is_table:
            return separators.pop()
        return None

    @cached_property
    def _possible_ids(self) -> int:
        lines = zip(self.filled.values(), self.first_words, strict=True)
        return sum(self._is_sclite or "\t" in line.lstrip() or _may_be_id(word) for line, word in lines)

    @property
    def _are_numbers(self) -> bool:
        return all(word.isdigit() for word in self.first_words)

    def _unclear(self, subject: str) -> UserError:
        return UserError(f"{subject} begin with {some(self.first_words, 3)}, which may be words or IDs. {_CHOOSE}")


def _may_be_id(word: str) -> bool:
    return bool(_NO_WORD.search(word) or _WITH_A_DIGIT.fullmatch(word))
