"""Matches a transcript with what a model heard, letter by letter. Either may have stretches that the other lacks."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

# Unrelated texts lose by these scores, and texts in which half of the letters are misheard still gain.
_MATCH = 8
_ERROR = 5
_NEVER = 1 << 28
_ANCHOR_LETTERS = 12
_PIECE_LETTERS = 1500
_MOST_CELLS = 16_000_000  # of one piece, at 8 bytes each


class Side(NamedTuple):
    words: Sequence[str]  # in ASCII, and none empty
    edge_costs: Sequence[int]  # [words + 1]: of starting or ending a stretch without a match before each word


class Joint(NamedTuple):
    """A place where a word starts on both sides."""

    reference: int  # the number of that word in the transcript
    hypothesis: int  # and among the model's words
    errors: int  # letters that differ since the joint before
    letters: int  # on the longer side since then


class _Letters(NamedTuple):
    codes: np.ndarray
    costs: np.ndarray  # [letters + 1], which is _NEVER within a word
    word_at: dict[int, int]

    @staticmethod
    def of(side: Side) -> "_Letters":
        starts = list(accumulate(map(len, side.words), initial=0))
        costs = np.full(starts[-1] + 1, _NEVER, np.int32)
        costs[starts] = side.edge_costs
        codes = np.frombuffer("".join(side.words).encode(), np.uint8)
        return _Letters(codes, costs, {start: number for number, start in enumerate(starts)})


Place = tuple[int, int]  # a letter on each side


class _Move(NamedTuple):
    before: Place
    after: Place
    is_error: bool


def matched_runs(reference: Side, hypothesis: Side) -> list[list[Joint]]:
    """Finds the stretches in which the two agree, in order. Time and memory grow only in proportion to the length."""
    first = _Letters.of(reference)
    second = _Letters.of(hypothesis)
    corners = [(0, 0), *_anchors(first, second), (len(first.codes), len(second.codes))]
    runs: list[list[Joint]] = []
    last = None
    errors = 0
    joint_at = (0, 0)
    for start, end in pairwise(corners):
        for before, after, is_error in _path(first, second, start, end):
            if before != last:
                runs.append([Joint(first.word_at[before[0]], second.word_at[before[1]], 0, 0)])
                errors = 0
                joint_at = before
            last = after
            errors += is_error
            if after[0] in first.word_at and after[1] in second.word_at:
                letters = max(after[0] - joint_at[0], after[1] - joint_at[1])
                runs[-1].append(Joint(first.word_at[after[0]], second.word_at[after[1]], errors, letters))
                errors = 0
                joint_at = after
    return runs


def _anchors(first: _Letters, second: _Letters) -> Iterator[Place]:
    """Yields places that surely correspond, far enough apart: phrases that each side has equally often, in order."""
    second_phrases = _phrases(second)
    shared: list[Place] = []
    for phrase, starts in _phrases(first).items():
        if len(starts) == len(second_phrases[phrase]):
            shared += zip(starts, second_phrases[phrase], strict=True)
    chain = _longest_rising(sorted(shared))
    last = (0, 0)
    for before, here, after in zip(chain, chain[2:], chain[4:], strict=False):
        first_span = after[0] - before[0]
        second_span = after[1] - before[1]
        is_in_step = abs(first_span - second_span) <= 0.1 * first_span
        area = (after[0] - last[0]) * (after[1] - last[1])
        if is_in_step and area > _PIECE_LETTERS**2:
            last = here
            yield here


def _phrases(side: _Letters) -> defaultdict[bytes, list[int]]:
    """Maps each phrase to all of its starts, since a recording may repeat minutes on end."""
    places = defaultdict(list)
    for start in side.word_at:
        if start + _ANCHOR_LETTERS <= len(side.codes):
            places[side.codes[start : start + _ANCHOR_LETTERS].tobytes()].append(start)
    return places


def _longest_rising(pairs: list[Place]) -> list[Place]:
    """Returns the longest chain that rises in its second numbers, of pairs that are sorted by their first."""
    if not pairs:
        return []
    ends: list[int] = []  # for each length, the pair that ends the best chain of it
    previous: dict[int, int] = {}  # the pair before each one in its chain
    for number, (_, place) in enumerate(pairs):
        length = bisect_left(ends, place, key=lambda each: pairs[each][1])
        if length:
            previous[number] = ends[length - 1]
        ends[length : length + 1] = [number]
    chain = [ends[-1]]
    while chain[-1] in previous:
        chain.append(previous[chain[-1]])
    return [pairs[number] for number in reversed(chain)]


def _path(first: _Letters, second: _Letters, start: Place, end: Place) -> list[_Move]:
    """Returns the moves of the best alignment from `start` to `end`, apart from those that skip."""
    rows = first.codes[start[0] : end[0]]
    columns = second.codes[start[1] : end[1]]
    if (len(rows) + 1) * (len(columns) + 1) > _MOST_CELLS:  # many minutes without one phrase in common
        return []
    row_costs = first.costs[start[0] : end[0] + 1]
    column_costs = second.costs[start[1] : end[1] + 1]
    matching, skipping = _scores(rows, columns, row_costs, column_costs)
    moves = []
    row = len(rows)
    column = len(columns)
    is_skipping = False
    while row or column:
        here = matching[row, column]
        edge = row_costs[row] + column_costs[column]
        if is_skipping:
            if skipping[row, column] == here - edge:
                is_skipping = False
            elif row and skipping[row, column] == skipping[row - 1, column]:
                row -= 1
            else:
                column -= 1
            continue
        is_same = bool(row and column and rows[row - 1] == columns[column - 1])
        gain = _MATCH if is_same else -_ERROR
        after = (start[0] + row, start[1] + column)
        if row and column and here == matching[row - 1, column - 1] + gain:
            row -= 1
            column -= 1
        elif here == skipping[row, column] - edge:
            is_skipping = True
            continue
        elif row and here == matching[row - 1, column] - _ERROR:
            is_same = False
            row -= 1
        else:
            is_same = False
            column -= 1
        moves.append(_Move((start[0] + row, start[1] + column), after, not is_same))
    return moves[::-1]


def _scores(
    rows: np.ndarray, columns: np.ndarray, row_costs: np.ndarray, column_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the best score up to each place, while matching and while skipping for free: [rows + 1, columns + 1]."""
    matching = np.full((len(rows) + 1, len(columns) + 1), -_NEVER, np.int32)
    skipping = matching.copy()
    slope = _ERROR * np.arange(len(columns) + 1, dtype=np.int32)
    matching[0, 0] = 0
    for row, own in enumerate(matching):
        if row:
            own[:] = matching[row - 1] - _ERROR
            gains = np.where(columns == rows[row - 1], _MATCH, -_ERROR)
            own[1:] = np.maximum(own[1:], matching[row - 1, :-1] + gains)
        own[:] = np.maximum.accumulate(own + slope) - slope
        edges = row_costs[row] + column_costs
        skipping[row] = np.maximum.accumulate(np.maximum(skipping[max(row - 1, 0)], own - edges))
        own[:] = np.maximum.accumulate(np.maximum(own, skipping[row] - edges) + slope) - slope
    return matching, skipping
