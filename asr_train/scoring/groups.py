"""Groups a set's utterances by a column of their manifest, or by their duration."""

import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from asr_train.scoring.error_rates import Pair

DURATION = "duration"
UNKNOWN = "(unknown)"

_SECONDS = (2, 5, 10, 30)  # between the groups of durations
_MOST_MEASURES = 10  # different fractions that are still taken for labels


class Group(NamedTuple):
    column: str
    value: str
    places: list[int]  # of its utterances in the set


def groups_of_field(pairs: Sequence[Pair], field: str) -> dict[str, list[int]]:
    """The places of the pairs that have each value of one of their fields."""
    return {group.value: group.places for group in _by_label(field, [getattr(pair, field) for pair in pairs])}


def groups_of_columns(columns: Mapping[str, Sequence[Any]], of_names: Container[str] = ()) -> dict[str, Group]:
    """The groups of each column, given its cells. Each is named by its value, or of several columns as COLUMN=VALUE.

    In the columns `of_names`, values that differ in any way are different.
    """
    groups = []
    for column, cells in columns.items():
        if column in of_names:
            groups += _by_label(column, cells)
        else:
            groups += _groups_of(column, cells)
    if len(columns) == 1:
        return {group.value: group for group in groups}
    return {f"{group.column}={group.value}": group for group in groups}


def _groups_of(column: str, cells: Sequence[Any]) -> list[Group]:
    if column == DURATION:
        return _by_range(column, cells, _SECONDS, " s")
    numbers = [_number(cell) for cell in cells]
    known = [number for number, cell in zip(numbers, cells, strict=True) if cell is not None]
    measures = [number for number in known if number is not None]
    is_measure = len(measures) == len(known) and not all(number.is_integer() for number in measures)
    if is_measure and len(set(measures)) > _MOST_MEASURES:
        quartiles = {float(f"{each:.3g}") for each in np.percentile(measures, [25, 50, 75])}
        return _by_range(column, numbers, sorted(quartiles), "")
    return _by_label(column, _in_usual_spelling([_label(cell) for cell in cells]))


def _in_usual_spelling(labels: Sequence[str]) -> list[str]:
    """Gives labels that differ only in case or Unicode form the spelling that most of them have."""
    usual: dict[str, str] = {}
    for label, _ in Counter(sorted(labels)).most_common():
        usual.setdefault(_folded(label), label)
    return [usual[_folded(label)] for label in labels]


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def _by_label(column: str, cells: Sequence[Any]) -> list[Group]:
    members = defaultdict(list)
    for place, cell in enumerate(cells):
        members[_label(cell)].append(place)
    return [Group(column, label, members[label]) for label in sorted(members, key=_order)]


def _by_range(column: str, numbers: Sequence[float | None], edges: Sequence[float], unit: str) -> list[Group]:
    labels = [f"under {edges[0]:g}{unit}"]
    labels += [f"{low:g} to {high:g}{unit}" for low, high in pairwise(edges)]
    labels.append(f"from {edges[-1]:g}{unit}")
    members: dict[str, list[int]] = {label: [] for label in (*labels, UNKNOWN)}
    for place, number in enumerate(numbers):
        if number is None:
            members[UNKNOWN].append(place)
        else:
            members[labels[bisect_right(edges, number)]].append(place)
    return [Group(column, label, places) for label, places in members.items() if places]


def _label(cell: Any) -> str:
    if cell is None:
        return UNKNOWN
    if isinstance(cell, float) and cell.is_integer():  # as pandas writes a column of integers with gaps
        return str(int(cell))
    return str(cell).strip() or UNKNOWN


def _order(label: str) -> tuple[bool, float, str]:
    number = _number(label)
    return number is None, number or 0, label


def _number(cell: Any) -> float | None:
    """A cell's finite number. In a table it is text."""
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    if np.isfinite(number):
        return number
    return None
