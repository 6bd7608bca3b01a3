"""Reads the columns by which `evaluate` and `compare` group a set's utterances."""

from collections.abc import Iterator, Sequence
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.formats.roles import USUAL
from asr_train.data.formats.text_files import column_name
from asr_train.scoring.groups import DURATION, Group, groups_of_columns

_ROLES = ("id", "speaker", "language", "prompt", "task", "model_labelled")
_NAMES = dict.fromkeys(("id", "speaker", "audio", "corpus"), True)  # told apart as written, as everywhere else


def groups_by(columns: Sequence[str], corpora: Sequence[Corpus]) -> dict[str, Group]:
    """Groups the scored rows of these corpora, taken one after another."""
    if not columns:
        return {}
    rows = [row for corpus in corpora for row in _rows(corpus)]
    cells = {column: [_cell(row, column) for row in rows] for column in columns}
    return groups_of_columns(cells, of_names=[column for column in columns if _cell(_NAMES, column)])


def groups_in_each(columns: Sequence[str], corpora: Sequence[Corpus]) -> Iterator[dict[str, Group]]:
    """Each corpus's part of the groups of them all, so that a group means the same in each."""
    groups = groups_by(columns, corpora)
    start = 0
    for corpus in corpora:
        end = start + len(corpus.scored_rows())
        own = {}
        for name, group in groups.items():
            places = [place - start for place in group.places if start <= place < end]
            if places:
                own[name] = group._replace(places=places)
        yield own
        start = end


def require_columns(columns: Sequence[str], corpora: Sequence[Corpus]) -> None:
    if not columns:
        return
    filled = {name: True for corpus in corpora for row in _rows(corpus) for name in row if row[name] is not None}
    for column in columns:
        if column_name(column) == "split":
            raise UserError("One split is read at a time, so it is nothing to group by. Choose it with --split.")
        if not _cell(filled, column):
            raise UserError(f"The data have no column '{column}' to group by. {suggest(column, filled)}")


def _rows(corpus: Corpus) -> list[dict[str, Any]]:
    rows = []
    for place, utterance in corpus.scored_rows().items():
        row = {role: getattr(utterance, role) for role in _ROLES}
        row["corpus"] = corpus.name
        row["audio"] = utterance.audio.place
        row["channel"] = utterance.audio.channel
        row |= utterance.other_columns or {}
        row[DURATION] = int(corpus.index.samples[place]) / SAMPLE_RATE or None
        rows.append(row)
    return rows


def _cell(row: dict[str, Any], column: str) -> Any:
    """A column that was read under a role, as client_id is the speaker, still answers to its own name."""
    name = column_name(column)
    names = [name, *(role for role, usual in USUAL.items() if name in usual)]
    return next((row[each] for each in names if each in row), None)
