"""Divides a test set into the segments that intervals and tests of significance treat as independent.

Errors come in bursts, so a segment is usually a whole utterance, or a whole group of them such as a speaker's. One that
holds much of the set would leave too few to go by, and is cut between words that every system got right.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

_LARGEST_SHARE = 0.1  # of a set's words, in a group or an utterance that stays whole
_SEGMENTS = 40  # in a set that is cut throughout
_FEWEST_WORDS = 10  # in a segment of a cut utterance

Groups = Sequence[Hashable | None]  # of each utterance; None if it is in none


def segment_counts(
    counts: np.ndarray, words: np.ndarray, errors_by_unit: Callable[[int], np.ndarray], groups: Groups | None = None
) -> np.ndarray:
    """Returns [segments, systems + 1]: each system's errors, and then the length of the reference.

    `counts` is the same for the utterances, and `words` [utterances] their size in words, whatever the unit of
    `counts`. `errors_by_unit(place)` gives [units, systems + 1], the rows that add up to that utterance's.
    """
    total = int(words.sum())
    pieces = words // max(_FEWEST_WORDS, total // _SEGMENTS)
    is_cut = (words > _LARGEST_SHARE * total) & (pieces > 1) & (counts[:, -1] > 1)
    labels = _labels(words, groups)[~is_cut]
    whole = np.zeros((len(counts), counts.shape[1]), np.int64)
    np.add.at(whole, labels, counts[~is_cut])
    parts = [whole[np.unique(labels)]]
    for place in np.flatnonzero(is_cut).tolist():
        units = errors_by_unit(place)
        units_a_word = max(1, round(len(units) / words[place]))
        starts = _starts(units[:, :-1].sum(1) > 0, int(pieces[place]), units_a_word)
        parts.append(np.add.reduceat(units, starts))
    return np.concatenate(parts)


def _labels(words: np.ndarray, groups: Groups | None) -> np.ndarray:
    """Returns for each utterance the place of the first in its group. Those of a large group stay apart."""
    labels = np.arange(len(words))
    if groups is None:
        return labels
    sizes = Counter[Hashable]()
    for group, size in zip(groups, words.tolist(), strict=True):
        sizes[group] += size
    largest = _LARGEST_SHARE * sizes.total()
    firsts: dict[Hashable, int] = {}
    for place, group in enumerate(groups):
        if group is not None and sizes[group] <= largest:
            labels[place] = firsts.setdefault(group, place)
    return labels


def _starts(is_wrong: np.ndarray, pieces: int, margin: int) -> np.ndarray:
    """Returns the units at which about so many pieces start, each with `margin` right units on both sides."""
    even = np.linspace(0, len(is_wrong), pieces, endpoint=False).astype(np.int64)
    wrong_before = np.concatenate([[0], is_wrong.cumsum()])
    wrong_around = wrong_before[2 * margin :] - wrong_before[: -2 * margin]
    boundaries = margin + np.flatnonzero(wrong_around == 0)
    following = np.searchsorted(boundaries, even[1:])
    starts = np.union1d([0], boundaries[following[following < len(boundaries)]])
    if 2 * len(starts) <= pieces:  # errors are the rule here, and no burst
        return np.unique(even)
    return starts
