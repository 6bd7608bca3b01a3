"""Reads a glossary: terms as they are written, each perhaps with the ways in which it sounds."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.data.formats.delimited import possible_headers, table
from asr_train.data.formats.hotwords import checked_phrase
from asr_train.data.formats.text_files import line_error, lines

_TERM_COLUMNS = ("term", "written", "display_as", "phrase", "word", "content")
_SOUND_COLUMNS = ("sounds_like", "soundslike", "sounds", "spoken", "pronunciation")
_BETWEEN_SOUNDS = re.compile("[|;,，、；]")


class Glossary(NamedTuple):
    terms: list[str]
    spellings: dict[str, str]  # the term for each way to say one

    @property
    def hotwords(self) -> list[str]:
        return list(dict.fromkeys([*self.terms, *self.spellings]))


def read_glossary(path: str) -> Glossary:
    """Takes lines of `TERM` or `TERM = SOUND | SOUND`, or a table with the columns `term` and `sounds_like`."""
    file = Path(path)
    if not file.is_file():
        raise UserError(f"There is no file at {path}. Write one, with a term on each line.")
    terms: list[str] = []
    spellings: dict[str, str] = {}
    for number, written, sounds in _entries(file):
        term = checked_phrase(written, file, number, len(terms) + len(spellings))
        terms.append(term)
        for sound in filter(str.strip, _BETWEEN_SOUNDS.split(sounds)):
            phrase = checked_phrase(sound, file, number, len(terms) + len(spellings)).lower()
            if spellings.setdefault(phrase, term) != term:
                raise line_error(file, number, f"'{phrase}' is how {spellings[phrase]} sounds too. Keep one of them")
    if not terms:
        raise UserError(f"{path} has no terms. Write one on each line.")
    return Glossary(list(dict.fromkeys(terms)), spellings)


def _entries(file: Path) -> Iterator[tuple[int | str, str, str]]:
    columns = _columns(file)
    if columns:
        term, *sounds = columns
        for record in table(file, columns):
            yield record.line, record.values.get(term) or "", "|".join(record.values.get(each) or "" for each in sounds)
        return
    for number, line in lines(file):
        written, _, said = line.partition("=")
        yield number, written, said


def _columns(file: Path) -> list[str]:
    """The column of the terms and any of their sounds, if the file is a table."""
    for header in possible_headers(file):
        terms = [name for name in _TERM_COLUMNS if name in header.names]
        if terms and len(header.names) > 1:
            return [terms[0], *(name for name in _SOUND_COLUMNS if name in header.names)]
    return []
