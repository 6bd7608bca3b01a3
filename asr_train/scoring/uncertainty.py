"""Intervals and tests of significance, from the counts in segments that are taken to be independent."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

SIGNIFICANT = 0.05  # the p-value below which a difference is not taken for chance

_QUANTILE = 1 - SIGNIFICANT / 2
_MOST_FOR_NONE = -math.log(SIGNIFICANT / 2)  # the mean of a Poisson count at which none is still plausible
_HALF = 0.5  # of an error, which each bound gets since errors come whole
_FEWEST_SEGMENTS = 3
_FEWEST_TO_PERMUTE = 12  # segments; fewer have too few arrangements to give a small p-value
_HALVES = 19_999
_MOST_POOLS = 128  # of segments, which keeps large sets fast
_MARGINS_TO_SHOW = 1.43  # of an interval, at which a test finds a true difference four times in five


class _Spread(NamedTuple):
    """The standard error of a sum of counts, with the degrees of freedom that it rests on."""

    error: float
    freedom: float

    @classmethod
    def of(cls, counts: np.ndarray, lengths: np.ndarray) -> "_Spread":
        """Resamples by the jackknife, which leaves out one segment at a time. Both arrays are [segments]."""
        total = lengths.sum()
        shifts = total * ((counts.sum() - counts) / (total - lengths) - counts.sum() / total)
        squares = np.square(shifts - shifts.mean())
        freedom = total**2 / np.square(lengths.astype(float)).sum() - 1  # as from so many segments of one size (Kish)
        # Where a few segments make all the spread, it is known only as well as from those few (Satterthwaite).
        unevenness = np.square(squares - squares.mean()).sum()
        if unevenness:
            freedom = min(freedom, 2 * squares.sum() ** 2 / unevenness)
        return cls(math.sqrt(squares.sum() * (len(counts) - 1) / len(counts)), max(float(freedom), 1.0))

    @property
    def margin(self) -> float:
        return float(stdtrit(self.freedom, _QUANTILE)) * self.error


def rate_interval(errors: np.ndarray, lengths: np.ndarray) -> list[float] | None:
    """Returns the 95% interval of 100 * sum(errors) / sum(lengths). Both are [segments]."""
    if np.count_nonzero(lengths) < _FEWEST_SEGMENTS:
        return None
    total = int(lengths.sum())
    count = int(errors.sum())
    if not count:
        return [0.0, min(100 * _MOST_FOR_NONE / total, 100.0)]
    # A few bad segments make most errors, so the truth may lie further above than below. Square roots even that out.
    root = math.sqrt(count)
    margin = (_Spread.of(errors, lengths).margin + _HALF) / (2 * root)
    return [100 * max(root - margin, 0) ** 2 / total, 100 * (root + margin) ** 2 / total]


class Difference(NamedTuple):
    """One system's rate minus another's, in points. The p-value is below 0.05 just where the interval lacks zero."""

    difference: float | None
    interval: list[float] | None
    p_value: float
    # How many times as many segments would be likely to show a difference of this size. None if there is none.
    times_the_speech: float | None = None

    @classmethod
    def of(cls, differences: np.ndarray, lengths: np.ndarray) -> "Difference":
        """Both are [segments]: the one system's errors minus the other's, and the length of the reference."""
        total = int(lengths.sum())
        if not total:
            return cls(None, None, 1.0)
        count = int(differences.sum())
        segments = np.count_nonzero(lengths)
        if segments < _FEWEST_SEGMENTS:
            return cls(100 * count / total, None, 1.0)
        if not differences.any():
            return cls(0.0, [-100 * _MOST_FOR_NONE / total, 100 * _MOST_FOR_NONE / total], 1.0)
        if segments < _FEWEST_TO_PERMUTE:
            low, high, p_value = _by_students_t(differences, lengths)
        else:
            low, high, p_value = _by_permutation(differences, lengths)
        times = None
        if count:
            margin = count - low if count > 0 else high - count
            times = (_MARGINS_TO_SHOW * margin / count) ** 2
        return cls(100 * count / total, [100 * low / total, 100 * high / total], p_value, times)


def _by_students_t(differences: np.ndarray, lengths: np.ndarray) -> tuple[float, float, float]:
    """Returns the bounds of the sum of the differences, and its p-value."""
    count = int(differences.sum())
    spread = _Spread.of(differences, lengths)
    # Segments that happen to agree still leave the chance that lies in counting.
    spread = spread._replace(error=max(spread.error, math.sqrt(np.abs(differences).sum())))
    p_value = 2 * float(stdtr(spread.freedom, -max(abs(count) - _HALF, 0) / spread.error))
    return count - spread.margin - _HALF, count + spread.margin + _HALF, p_value


def _by_permutation(differences: np.ndarray, lengths: np.ndarray) -> tuple[float, float, float]:
    """As `_by_students_t`, but one wild segment, as when a model loops, does not hide what all the others show.

    To swap the systems in a random half of the segments changes the sum by twice that half's. So the halves give the
    p-value of a paired permutation test, and their rates give the values that it would not reject (Hartigan, 1969).
    """
    pools = np.arange(len(lengths)) % _MOST_POOLS
    pooled = np.stack([np.bincount(pools, differences), np.bincount(pools, lengths)], 1)
    sums, sizes = (_halves()[:, : len(pooled)] @ pooled).T
    estimates = np.sort(sums * lengths.sum() / np.maximum(sizes, 1))
    as_extreme = min(np.count_nonzero(sums <= 0), np.count_nonzero(sums >= 0))
    rank = round(SIGNIFICANT / 2 * (_HALVES + 1)) - 2  # the most that are as extreme at a significant p-value
    p_value = min(2 * (1 + int(as_extreme)) / (1 + _HALVES), 1.0)
    return float(estimates[rank]) - _HALF, float(estimates[-1 - rank]) + _HALF, p_value


@cache
def _halves() -> np.ndarray:
    """Returns [halves, pools]: 1 for each pool of segments that a random half has."""
    return np.random.default_rng(0).integers(0, 2, (_HALVES, _MOST_POOLS), np.uint8).astype(np.float64)


def allowing_for_their_number(p_values: Sequence[float]) -> list[float]:
    """Raises p-values by Holm's rule, so that all of these tests together raise a false alarm as seldom as one."""
    raised = [0.0] * len(p_values)
    highest = 0.0
    for rank, place in enumerate(np.argsort(p_values).tolist()):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        raised[place] = min(highest, 1.0)
    return raised
