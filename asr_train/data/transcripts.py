"""Texts by ID, from `id text` lines, a table with those columns, or any manifest. No audio is looked at."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.core.id_lines import read_id
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.manifests import UnknownFormat, read_utterances, text_files
from asr_train.data.manifests.source import ReadOptions, Source, Trail, no_such_data
from asr_train.data.manifests.text_files import MAX_TITLE_LINES
from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import Normaliser

# The names that the two columns of a table may have, in any format.
_HEADER_WORDS = {"id", "text", "path", "sentence", "file_name", "transcription", "transcript"}


def read_transcripts(path: str) -> dict[str, Utterance]:
    found: dict[str, Utterance] = {}
    for utterance in _utterances(path):
        if found.setdefault(utterance.id, utterance) is not utterance:
            raise UserError(f"{path} has the ID '{utterance.id}' twice, so it cannot be scored. Remove one.")
    return found


def _utterances(path: str) -> Iterator[Utterance]:
    if not Path(path).exists():
        raise no_such_data(path)
    options = ReadOptions(text_only=True)
    source = Source(Path(path), options, Trail())
    if _is_as_we_write(source):
        yield from _id_lines(source.path)
    elif source.json_keys >= {"id", "text"} or source.has_columns("id", "text"):
        for record in source.json_records() if source.json_keys else text_files.table(source.path, ("id", "text")):
            yield Utterance(record.required("id"), AudioRef(""), record.text("text"), record.label("speaker"))
    else:
        try:
            yield from read_utterances(path, options)
        except UnknownFormat:
            if source.json_keys:
                raise
            yield from _id_lines(source.path)


def _is_as_we_write(source: Source) -> bool:
    """Two columns and no header. Such a file is not searched for other formats, which its words might resemble."""
    rows = [line.lower().split("\t") for line in source.head.split("\n")[:-1]]
    is_header = any(_HEADER_WORDS.issuperset(cell.strip(' "') for cell in row) for row in rows[:MAX_TITLE_LINES])
    return bool(rows) and all(len(row) == 2 for row in rows) and not is_header and not source.head.startswith("{")


def _id_lines(path: Path) -> Iterator[Utterance]:
    for number, line in text_files.all_lines(path):
        if len(re.findall(r"\t+", line.strip())) > 1:
            message = "there are more than two columns. Add a header that names `id` and `text`"
            raise text_files.line_error(path, number, message)
        if line.strip():  # after a tab, as `transcribe` prints it, an ID may hold spaces
            key, *text = line.lstrip().split("\t" if "\t" in line.lstrip() else None, 1)
            yield Utterance(read_id(key.strip()), AudioRef(""), "".join(text))


def paired(
    references: Mapping[Any, Utterance], heard: Mapping[Any, str], normaliser: Normaliser, corpus: str | None = None
) -> list[Pair]:
    """Both mappings have the same kind of key. A reference without a hypothesis is scored as missing."""
    return [
        Pair(
            each.id, normaliser(each.text or ""), normaliser(heard[key]) if key in heard else None, each.speaker, corpus
        )
        for key, each in references.items()
    ]
