"""Texts by ID, from `id text` lines, a table with those columns, or any manifest. No audio is looked at."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.manifests import UnknownFormat, read_utterances, text_files
from asr_train.data.manifests.source import ReadOptions, Source, Trail, no_such_data
from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import Normaliser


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
    if source.json_keys >= {"id", "text"} or source.has_columns("id", "text"):
        for record in source.json_records() if source.json_keys else text_files.table(source.path, ("id", "text")):
            yield Utterance(record.required("id"), AudioRef(""), record.text("text"), record.label("speaker"))
        return
    try:
        yield from read_utterances(path, options)
    except UnknownFormat:
        if source.json_keys:
            raise
        for number, line in text_files.all_lines(Path(path)):
            if len(re.findall(r"\t+", line.strip())) > 1:
                message = "there are more than two columns. Add a header that names `id` and `text`"
                raise text_files.line_error(Path(path), number, message) from None
            if line.strip():  # after a tab, as `transcribe` prints it, an ID may hold spaces
                key, *text = line.lstrip().split("\t" if "\t" in line.lstrip() else None, 1)
                yield Utterance(key.strip(), AudioRef(""), "".join(text))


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
