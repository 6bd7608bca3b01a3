"""Texts by ID, from lines of text, a table with those columns, or any manifest."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import UnknownFormat, arrow_tables, read_utterances, text_files
from asr_train.data.formats.delimited import MAX_TITLE_LINES, table
from asr_train.data.formats.roles import has_role
from asr_train.data.formats.source import DataSource, ReadDependencies, ReadOptions
from asr_train.data.formats.splits import warn_of_misuse
from asr_train.data.index.wordless import is_heard_speech, is_wordless
from asr_train.data.naming import numbered, repeat_numbers
from asr_train.scoring.error_rates import Pair
from asr_train.storage.id_lines import read_id
from asr_train.storage.paths import DataPath, data_files
from asr_train.text.normalise import Normaliser

logger = logging.getLogger(__name__)

# The names that the two columns of a table may have, in any format.
_HEADER_WORDS = {"id", "text", "path", "sentence", "file_name", "transcription", "transcript"}
_NO_WORD = re.compile(r"_|\.(?:wav|flac|mp3|ogg|opus|m4a|sph)$|^\"\S*\\")
_WITH_A_DIGIT = re.compile(r"(?=.*\d)[!-~]+")  # most IDs are so, but so are B12 and 1999
_FIRST_CELL = re.compile(r"\s*\"?([^\s|,;\"]+)\"?(\||[,;](?!\d{3}\b))[^\t]*")  # but not that of 1,000
_MANY_LINES = 5  # so many sentences do not all begin with such a word
_CHOOSE = "Pass --ids if each line begins with an ID, or --no-ids if it is only text."


class TextLines:
    """A file with a transcript on each line, with or without an ID. A word is never taken for an ID."""

    def __init__(self, path: DataPath) -> None:
        self.path = path
        self.lines = dict(text_files.all_lines(path))
        self.filled = {number: line for number, line in self.lines.items() if line.strip()}

    @cached_property
    def first_words(self) -> list[str]:
        """The part of each line that would be its ID."""
        return [key for key, _ in self.with_ids()]

    @cached_property
    def shows_ids(self) -> bool:
        """Whether the file alone shows that it has IDs: by a tab after them, or by their shape."""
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
        """Whether what is taken for IDs cannot be text."""
        return len(self.filled) >= _MANY_LINES and all(map(_may_be_id, self.first_words)) and not self._are_numbers

    def has_ids(self, known: Collection[str]) -> bool:
        """Whether the lines have IDs. `known` has those of the files that this one belongs with."""
        if not self.filled:
            return bool(known)
        if self.shows_ids or 2 * sum(word in known for word in self.first_words) > len(self.filled):
            return True
        if 2 * self._possible_ids > len(self.filled):
            raise self._unclear(f"The lines of {self.path}")
        return False

    def require_other_first_words(self, others: Sequence["TextLines"]) -> None:
        """Refuses first words that may be IDs: none is repeated, and another file has only these, or reorders them."""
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
        if "\t" in line.lstrip():
            cells = re.split(r"\t+", line.strip())
        else:
            cells = line.split(maxsplit=1)
        cells[0] = read_id(cells[0].strip())
        return cells

    def numbered(self) -> Iterator[tuple[str, str]]:
        """Each line's number and text. An empty line is an empty transcript."""
        return ((str(number), line.strip()) for number, line in self.lines.items())

    @cached_property
    def _is_sclite(self) -> bool:
        """Whether this is sclite's `trn`, which has the words, then the ID in brackets."""
        ends = (re.search(r"\((\S{1,200})\)\s*$", line[-300:]) for line in self.filled.values())
        return all(end and _may_be_id(end[1]) for end in ends)

    @cached_property
    def _separator(self) -> str | None:
        """The separator of a table without a header, such as LJSpeech's `ID|text`."""
        starts = list(filter(None, map(_FIRST_CELL.fullmatch, self.filled.values())))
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


class Transcripts(NamedTuple):
    by_id: dict[str, Utterance]
    has_ids: bool  # if not, each line has its number for an ID


def read_transcripts(
    paths: list[str], ids: bool | None = None, belong_together: bool = False, reading: ReadOptions | None = None
) -> list[Transcripts]:
    """The texts in each file.

    `ids` says whether lines of text begin with an ID, where the files do not show that themselves.
    Files that `belong_together` are about the same utterances, so the IDs in one show what is an ID in another.
    Of such files, only the first is read with the options in `reading`.
    """
    files = []
    for path in paths:
        file = _open(path, reading)
        if reading and reading.use == "test" and not isinstance(file, TextLines):
            file |= _untranscribed_speech(file, path, reading)
        files.append(file)
        if belong_together:
            reading = None
    lines = [each for each in files if isinstance(each, TextLines) and ids is None]
    known = {key for each in files if not isinstance(each, TextLines) for key in each}
    doubtful = [each for each in lines if each.shows_ids and not each.leaves_no_doubt and not known]
    if doubtful:
        taken = some(doubtful[0].first_words, 3)
        logger.info("In %s, these are taken for IDs: %s. If they are text, pass --no-ids.", doubtful[0].path, taken)
    known |= {key for each in lines if each.shows_ids for key in each.first_words}
    if belong_together and not known and len(lines) > 1:
        lines[0].require_other_first_words(lines[1:])
    if not belong_together:
        known = set()
    return [_as_transcripts(file, ids, known) for file in files]


def _as_transcripts(file: dict[str, Utterance] | TextLines, ids: bool | None, known: Collection[str]) -> Transcripts:
    if not isinstance(file, TextLines):
        return Transcripts(file, has_ids=True)
    if ids is None:
        ids = file.has_ids(known)
    rows = file.with_ids() if ids else file.numbered()
    utterances = (Utterance(key, AudioRef(""), text) for key, text in rows)
    return Transcripts(_by_id(utterances, file.path), ids)


def _by_id(utterances: Iterable[Utterance], path: DataPath) -> dict[str, Utterance]:
    found: dict[str, Utterance] = {}
    for utterance in utterances:
        if found.setdefault(utterance.id, utterance) is not utterance:
            raise UserError(f"{path} has the ID '{utterance.id}' twice, so it cannot be scored. Remove one.")
    return found


def _untranscribed_speech(found: Mapping[str, Utterance], path: str, reading: ReadOptions) -> dict[str, Utterance]:
    """The references without words whose audio is at hand and holds speech, each with None for its text."""
    wordless = {key for key, each in found.items() if is_wordless(each.text)}
    speech = {}
    if wordless:
        with suppress(UserError):  # the file need not name any audio
            for utterance in _numbered(read_utterances(path, reading)):
                if utterance.id in wordless and is_heard_speech(utterance.audio):
                    speech[utterance.id] = found[utterance.id]._replace(text=None)
    return speech


def _numbered(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    """A manifest's utterances under the IDs that its index gives them, and so every command that reads its audio."""
    rows = list(utterances)
    ids = [each.id for each in rows]
    for utterance, number in zip(rows, repeat_numbers(ids, set(ids).__contains__), strict=True):
        yield utterance._replace(id=numbered(utterance.id, number))


def _open(path: str, reading: ReadOptions | None) -> dict[str, Utterance] | TextLines:
    options = replace(reading or ReadOptions(), text_only=True)
    (first, *others) = data_files(path)
    source = DataSource(first, options, ReadDependencies())
    if others or options.columns or options.subset or options.split or arrow_tables.is_table(first):
        return _from_manifest(path, options, first)
    if _is_as_we_write(source):
        return TextLines(source.path)
    if source.json_keys >= {"id", "text"} or source.has_columns("id", "text"):
        records = list(source.json_records() if source.json_keys else table(source.path, ("id", "text")))
        utterances: Iterable[Utterance] = map(_without_audio, records)
        if records and has_role("audio", records[0].values):
            utterances = _numbered(utterances)
        return _by_id(utterances, source.path)
    try:
        return _from_manifest(path, options, first)
    except UnknownFormat:
        if source.json_keys:
            raise
        return TextLines(source.path)


def _from_manifest(path: str, options: ReadOptions, first: DataPath) -> dict[str, Utterance]:
    dependencies = ReadDependencies()
    found = _by_id(_numbered(read_utterances(path, options, dependencies)), first)
    warn_of_misuse(path, dependencies.only_split, options.use)
    return found


def _without_audio(record: text_files.Record) -> Utterance:
    return Utterance(
        record.required("id"), AudioRef(""), record.text("text"), record.label("speaker"), record.label("language")
    )


def _is_as_we_write(source: DataSource) -> bool:
    """Whether the file has two columns and no header. It is then tried as no format, which its words might resemble."""
    rows = [line.lower().split("\t") for line in source.head.split("\n")[:-1]]
    is_header = any(_HEADER_WORDS.issuperset(cell.strip(' "') for cell in row) for row in rows[:MAX_TITLE_LINES])
    return bool(rows) and all(len(row) == 2 for row in rows) and not is_header and not source.head.startswith("{")


def paired(
    references: Mapping[Any, Utterance],
    hypotheses: Mapping[Any, str],
    normaliser: Normaliser,
    corpus: str | None = None,
) -> list[Pair]:
    """Each reference with the hypothesis of the same key, both normalised.

    One without any is missing, and counts towards no rate.
    """
    pairs = []
    for key, each in references.items():
        language = each.language or normaliser.language
        hypothesis = None
        if key in hypotheses:
            hypothesis = normaliser(hypotheses[key], language)
        reference = normaliser(each.text or "", language)
        pairs.append(Pair(each.id, reference, hypothesis, each.speaker, corpus, language, each.audio.recording))
    return pairs
