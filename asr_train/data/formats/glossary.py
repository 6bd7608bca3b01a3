"""Reads a glossary: terms as they are written, each perhaps with the ways in which it sounds."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.data.formats.delimited import possible_headers, table
from asr_train.data.formats.hotwords import checked_phrase
from asr_train.data.formats.text_files import line_error, lines

_TERM_COLUMNS = ("term", "written", "display_as", "displayas", "phrase", "word", "content")
_SOUND_COLUMNS = ("sounds_like", "soundslike", "sounds", "spoken", "pronunciation")
_BULLET = re.compile(r"^\s*[-*•]\s+")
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
    terms, sounds = _columns(file)
    if terms:
        for record in table(file, [*terms, *sounds]):
            written = next(filter(None, map(record.values.get, terms)), "")
            yield record.line, written, "|".join(record.values.get(each) or "" for each in sounds)
        return
    for number, line in lines(file):
        written, _, said = _BULLET.sub("", line).partition("=")
        if "," in written and file.suffix.lower() == ".csv":
            raise line_error(file, number, "a table needs a header. Put `term,sounds_like` in its first line")
        yield number, written, said


def _columns(file: Path) -> tuple[list[str], list[str]]:
    """If the file is a table: its columns of terms, of which a row's first filled one counts, and those of sounds."""
    for header in possible_headers(file):
        terms = [name for name in _TERM_COLUMNS if name in header.names]
        is_alone = header.line == 1 and file.suffix.lower() in (".csv", ".tsv")
        if terms and (len(header.names) > 1 or is_alone):
            return terms, [name for name in _SOUND_COLUMNS if name in header.names]
    return [], []
