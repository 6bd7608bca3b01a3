"""Texts by ID, from lines of text, a table with those columns, or any manifest. No audio is looked at."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import UnknownFormat, arrow_tables, read_utterances, text_files
from asr_train.data.formats.patterns import data_files
from asr_train.data.formats.source import ReadDependencies, ReadOptions, Source
from asr_train.data.formats.splits import warn_of_misuse
from asr_train.data.formats.text_files import MAX_TITLE_LINES
from asr_train.data.formats.text_lines import TextLines
from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import Normaliser

logger = logging.getLogger(__name__)

# The names that the two columns of a table may have, in any format.
_HEADER_WORDS = {"id", "text", "path", "sentence", "file_name", "transcription", "transcript"}


class Transcripts(NamedTuple):
    by_id: dict[str, Utterance]
    has_ids: bool  # if not, each line has its number for an ID


def read_transcripts(
    paths: list[str], ids: bool | None = None, belong_together: bool = False, reading: ReadOptions | None = None
) -> list[Transcripts]:
    """`ids` says whether lines of text begin with an ID, where the files do not show that themselves.

    Files that `belong_together` are about the same utterances, so the IDs in one show what is an ID in another.
    Of such files, only the first is read with the options in `reading`.
    """
    files = [_open(path, None if belong_together and place else reading) for place, path in enumerate(paths)]
    lines = [each for each in files if isinstance(each, TextLines) and ids is None]
    known = {key for each in files if not isinstance(each, TextLines) for key in each}
    doubtful = [each for each in lines if each.shows_ids and not each.leaves_no_doubt and not known]
    if doubtful:
        path = doubtful[0].path
        taken = some(doubtful[0].first_words, 3)
        logger.info("In %s, these are taken for IDs: %s. If they are text, pass --no-ids.", path, taken)
    known |= {key for each in lines if each.shows_ids for key in each.first_words}
    if belong_together and not known and len(lines) > 1:
        lines[0].require_other_first_words(lines[1:])
    return [
        _from_lines(each, ids, known if belong_together else ())
        if isinstance(each, TextLines)
        else Transcripts(each, has_ids=True)
        for each in files
    ]


def _from_lines(lines: TextLines, ids: bool | None, known: Collection[str]) -> Transcripts:
    has_ids = lines.has_ids(known) if ids is None else ids
    rows = lines.with_ids() if has_ids else lines.numbered()
    return Transcripts(_by_id((Utterance(key, AudioRef(""), text) for key, text in rows), lines.path), has_ids)


def _by_id(utterances: Iterable[Utterance], path: Path) -> dict[str, Utterance]:
    found: dict[str, Utterance] = {}
    for utterance in utterances:
        if found.setdefault(utterance.id, utterance) is not utterance:
            raise UserError(f"{path} has the ID '{utterance.id}' twice, so it cannot be scored. Remove one.")
    return found


def _open(path: str, reading: ReadOptions | None) -> dict[str, Utterance] | TextLines:
    options = replace(reading or ReadOptions(), text_only=True)
    (first, *others) = data_files(path)
    source = Source(first, options, ReadDependencies())
    if others or options.columns or options.subset or options.split or arrow_tables.is_table(first):
        return _from_manifest(path, options, first)
    if _is_as_we_write(source):
        return TextLines(source.path)
    if source.json_keys >= {"id", "text"} or source.has_columns("id", "text"):
        records = source.json_records() if source.json_keys else text_files.table(source.path, ("id", "text"))
        return _by_id(map(_without_audio, records), source.path)
    try:
        return _from_manifest(path, options, first)
    except UnknownFormat:
        if source.json_keys:
            raise
        return TextLines(source.path)


def _from_manifest(path: str, options: ReadOptions, first: Path) -> dict[str, Utterance]:
    dependencies = ReadDependencies()
    found = _by_id(read_utterances(path, options, dependencies), first)
    warn_of_misuse(path, dependencies.only_split, options.use)
    return found


def _without_audio(record: text_files.Record) -> Utterance:
    labels: dict[str, Any] = {key: record.label(key) for key in ("speaker", "language")}
    return Utterance(record.required("id"), AudioRef(""), record.text("text"), **labels)


def _is_as_we_write(source: Source) -> bool:
    """Two columns and no header. Such a file is not searched for other formats, which its words might resemble."""
    rows = [line.lower().split("\t") for line in source.head.split("\n")[:-1]]
    is_header = any(_HEADER_WORDS.issuperset(cell.strip(' "') for cell in row) for row in rows[:MAX_TITLE_LINES])
    return bool(rows) and all(len(row) == 2 for row in rows) and not is_header and not source.head.startswith("{")


def paired(
    references: Mapping[Any, Utterance], heard: Mapping[Any, str], normaliser: Normaliser, corpus: str | None = None
) -> list[Pair]:
    """Both mappings have the same kind of key. A reference without a hypothesis is scored as missing."""
    pairs = []
    for key, each in references.items():
        language = each.language or normaliser.language
        hypothesis = normaliser(heard[key], language) if key in heard else None
        pairs.append(Pair(each.id, normaliser(each.text or "", language), hypothesis, each.speaker, corpus, language))
    return pairs
