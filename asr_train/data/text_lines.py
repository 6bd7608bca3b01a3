"""A file with a transcript on each line, with or without an ID. A word is never taken for an ID."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from asr_train.core.errors import UserError, some
from asr_train.core.id_lines import read_id
from asr_train.data.manifests import text_files

# No word has an underscore or a file's suffix, a digit after a letter or a hyphen, or begins with a zero.
_UNLIKE_A_WORD = re.compile(r"_|\.(?:wav|flac|mp3|ogg|opus|m4a|sph)$|[A-Za-z/-]\d|^0\d+$|^\d{5,}$|^\"\S*\\")
_CHOOSE = "Pass --ids if each line begins with an ID, or --no-ids if it is only text."


class TextLines:
    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, dict(text_files.all_lines(path))
        self.filled = {number: line for number, line in self.lines.items() if line.strip()}

    @cached_property
    def first_words(self) -> list[str]:
        """Or what else would be the IDs."""
        return [key for key, _ in self.with_ids()]

    @cached_property
    def shows_ids(self) -> bool:
        """By their shape or a tab after them, or since the lines are numbered."""
        words = self.first_words
        is_numbered = len(words) > 2 and words[1:] == [str(n + (words[0] == "1")) for n in range(1, len(words))]
        return bool(words) and (is_numbered or self._unlike_words == len(words))

    def has_ids(self, known: Collection[str]) -> bool:
        """`known` has the IDs of the files that this one belongs with."""
        if self.shows_ids or not self.filled or 2 * sum(word in known for word in self.first_words) > len(self.filled):
            return True
        if 2 * self._unlike_words > len(self.filled):
            number = next(number for number in self.filled if not self._has_id(number))
            raise UserError(f"Most lines of {self.path} begin with an ID, but line {number} may not. {_CHOOSE}")
        return False

    def require_other_first_words(self, others: Sequence["TextLines"]) -> None:
        """If each line of one file begins as just one line of another does, these words may be IDs."""
        own = set(self.first_words)
        for other in others:
            theirs = set(other.first_words)
            if len(own) == len(self.filled) and 0 < len(theirs) == len(other.filled) and theirs <= own:
                raise UserError(
                    f"The lines of {self.path} and {other.path} begin with {some(other.first_words, 3)}, which may be "
                    f"words or IDs. {_CHOOSE}"
                )

    def with_ids(self) -> Iterator[tuple[str, str]]:
        for number, line in self.filled.items():
            if len(re.findall(r"\t+", line.strip())) > 1:
                message = "there are more than two columns. Add a header that names `id` and `text`"
                raise text_files.line_error(self.path, number, message)
            if self._is_sclite:
                words, _, key = line.strip().removesuffix(")").rpartition("(")
                yield key, words.strip().removeprefix("<s>").removesuffix("</s>")
            else:  # after a tab, as `transcribe` prints it, an ID may hold spaces
                key, *text = line.lstrip().split("\t" if "\t" in line.lstrip() else None, 1)
                yield read_id(key.strip()), "".join(text)

    def numbered(self) -> Iterator[tuple[str, str]]:
        """An empty line is an empty transcript."""
        return ((str(number), line.strip()) for number, line in self.lines.items())

    @cached_property
    def _is_sclite(self) -> bool:
        """sclite's `trn` has the words, then the ID in brackets."""
        ends = (re.search(r"\((\S{1,200})\)\s*$", line[-300:]) for line in self.filled.values())
        return all(end and _UNLIKE_A_WORD.search(end[1]) for end in ends)

    @cached_property
    def _unlike_words(self) -> int:
        return sum(map(self._has_id, self.filled))

    def _has_id(self, number: int) -> bool:
        line = self.filled[number].lstrip()
        return self._is_sclite or "\t" in line or _UNLIKE_A_WORD.search(line.split(None, 1)[0]) is not None
