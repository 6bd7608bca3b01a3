"""N-gram models over numbered words or tokens, with interpolated Kneser-Ney smoothing. Exports copy this file.

KenLM's estimator comes in no wheel, so the n-grams are counted here, by sorting.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DISCOUNT = 0.75
# In the place of a symbol: a token that says no word, such as a comma or a timestamp, and one that ends a sentence.
SILENT = -1
ENDS_SENTENCE = -2


class Level(NamedTuple):
    """The n-grams of one length, in the order of their keys. Their scores are natural logs."""

    keys: np.ndarray  # the place of its context in the level below, times the number of symbols, plus its last symbol
    scores: np.ndarray
    backoffs: np.ndarray  # of each as a context; 0 if nothing follows it


class _Counted(NamedTuple):
    keys: np.ndarray
    counts: np.ndarray
    suffixes: np.ndarray  # the place in the level below of each without its first symbol


class NgramModel(NamedTuple):
    """Its symbols are numbered from 0. The last two start and end a sentence."""

    levels: Sequence[Level]  # the first has every symbol

    @property
    def symbols(self) -> int:
        return len(self.levels[0].keys)

    @property
    def start(self) -> int:
        return self.symbols - 2

    def scores_after(self, history: Sequence[int]) -> np.ndarray:
        """[symbols]: the log-probability of each as the next one."""
        scores = self.levels[0].scores.copy()
        for length in range(1, min(len(history) + 1, len(self.levels))):
            context = self._place(history[-length:])
            if context is None:
                break
            scores += self.levels[length - 1].backoffs[context]
            level = self.levels[length]
            first, last = level.keys.searchsorted([context * self.symbols, (context + 1) * self.symbols])
            scores[level.keys[first:last] % self.symbols] = level.scores[first:last]
        return scores

    def _place(self, gram: Sequence[int]) -> int | None:
        place = gram[0]
        for level, symbol in zip(self.levels[1:], gram[1:], strict=False):
            key = place * self.symbols + symbol
            place = int(level.keys.searchsorted(key))
            if place == len(level.keys) or level.keys[place] != key:
                return None
        return place


def estimate(text: np.ndarray, symbols: int, order: int, most_ngrams: int | None = None) -> NgramModel:
    """`text` has each sentence between its start and its end. Past `most_ngrams`, the rarest n-grams are left out."""
    counted = _count(text, symbols, order)
    fewest = _fewest_kept(counted, most_ngrams)
    levels: list[Level] = []
    lower = np.full(1, 1 / (symbols - 1))  # any but the start
    were_kept = np.ones(1, bool)
    for size, level in enumerate(counted, 1):
        counts = level.counts
        if size < order:  # it stands in for longer ones, so it counts the different symbols that come before it
            continuations = np.bincount(counted[size].suffixes, minlength=len(counts))
            counts = np.where(continuations > 0, continuations, counts)
        is_kept = (level.counts >= fewest) | (size == 1)
        contexts = level.keys // symbols
        totals = np.bincount(contexts, counts, len(lower)).clip(1)
        shares = (counts - DISCOUNT).clip(0) * is_kept / totals[contexts]
        backoffs = 1 - np.bincount(contexts, shares, len(lower))
        lower = shares + backoffs[contexts] * lower[level.suffixes]
        if levels:
            levels[-1].backoffs[:] = np.log(backoffs[were_kept])
        keys = (were_kept.cumsum() - 1)[contexts[is_kept]] * symbols + level.keys[is_kept] % symbols
        levels.append(Level(keys, np.log(lower[is_kept]).astype(np.float32), np.zeros(len(keys), np.float32)))
        were_kept = is_kept
    levels[0].scores[symbols - 2] = -np.inf
    return NgramModel(levels)


def _count(text: np.ndarray, symbols: int, order: int) -> list[_Counted]:
    is_predicted = text != symbols - 2
    unigrams = np.bincount(text[is_predicted], minlength=symbols)
    counted = [_Counted(np.arange(symbols), unigrams, np.zeros(symbols, np.int32))]
    places = text  # for each position, that of the n-gram which ends there; -1 if the sentence is too short so far
    for _ in range(order - 1):
        has_one = np.concatenate([[False], places[:-1] >= 0]) & is_predicted
        keys = places[:-1][has_one[1:]].astype(np.int64) * symbols + text[has_one]
        keys, found, counts = np.unique(keys, return_inverse=True, return_counts=True)
        suffixes = np.empty(len(keys), np.int32)
        suffixes[found] = places[has_one]
        counted.append(_Counted(keys, counts.astype(np.int32), suffixes))
        places = np.full(len(text), -1, np.int32)
        places[has_one] = found
    return counted


def _fewest_kept(counted: Sequence[_Counted], most_ngrams: int | None) -> int:
    """How often an n-gram must occur. One limit for all lengths keeps the parts of whatever is kept."""
    fewest = 1
    while most_ngrams and sum(int((level.counts >= fewest).sum()) for level in counted[1:]) > most_ngrams:
        fewest += 1
    return fewest
