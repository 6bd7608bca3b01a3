"""Divides a test set into the segments that intervals and tests of significance treat as independent.

Errors come in bursts, and some speakers are harder than others. So a segment is a whole speaker or recording, if
there are enough of those. Otherwise the large ones count clip by clip, and a clip that holds much of the set is cut
between words that every system got right.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asr_train.scoring.error_rates import Source

FEWEST_SOURCES = 3

_MOST_IN_ONE_SOURCE = 0.5  # of a set's words, if all sources are to stay whole
_LARGEST_SHARE = 0.1  # of its words, in a source or an utterance that stays whole in any case
_SEGMENTS = 40  # in a set that is cut throughout
_FEWEST_WORDS = 10  # in a segment of a cut utterance


class Segmentation:
    def __init__(self, words: np.ndarray, sources: Sequence[Source | None]) -> None:
        """`words` [utterances] are their sizes. An utterance without a source is one of its own."""
        self._words = words
        self._sources = sources
        total = int(words.sum())
        firsts: dict[Source, int] = {}
        own = np.arange(len(words))
        # Each utterance's label is the place of the first in its segment.
        self._labels = own.copy()
        for place, source in enumerate(sources):
            if source:
                self._labels[place] = firsts.setdefault(source, place)
        sizes = np.bincount(self._labels, words, len(words))
        self.source_count = int(np.count_nonzero(sizes))
        self.is_by_source = self.source_count >= FEWEST_SOURCES and sizes.max() <= _MOST_IN_ONE_SOURCE * total
        self._pieces = words // max(_FEWEST_WORDS, total // _SEGMENTS)
        self._is_cut = np.zeros(len(words), bool)
        if not self.is_by_source:
            self._labels = np.where(sizes[self._labels] > _LARGEST_SHARE * total, own, self._labels)
            self._is_cut = (words > _LARGEST_SHARE * total) & (self._pieces > 1)

    def counts(self, counts: np.ndarray, errors_by_unit: Callable[[int], np.ndarray]) -> np.ndarray:
        """Returns [segments, systems + 1]: each system's errors, and then the length of the reference.

        `counts` is the same for the utterances. `errors_by_unit(place)` gives [units, systems + 1], the rows that add
        up to that utterance's.
        """
        is_cut = self._is_cut & (counts[:, -1] > 1)
        whole = np.zeros(counts.shape, np.int64)
        np.add.at(whole, self._labels[~is_cut], counts[~is_cut])
        parts = [whole[whole.any(1)]]
        for place in np.flatnonzero(is_cut).tolist():
            units = errors_by_unit(place)
            units_a_word = max(1, round(len(units) / self._words[place]))
            starts = _starts(units[:, :-1].sum(1) > 0, int(self._pieces[place]), units_a_word)
            parts.append(np.add.reduceat(units, starts))
        return np.concatenate(parts)

    def as_json(self) -> dict[str, Any]:
        """What the sources mostly are, how many there are, and whether the figures tell of new ones."""
        kinds = Counter(source.kind if source else "clip" for source in self._sources)
        kind = max(kinds, key=kinds.__getitem__, default="clip")
        return {"unit": kind, "count": self.source_count, "generalises": bool(self.is_by_source)}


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
