"""Confidence intervals and significance tests for error rates.

Whole utterances are resampled, because the errors within an utterance are correlated.
"""

from collections.abc import Iterator

import numpy as np

RESAMPLES = 2000
_MOST_CELLS = 2_000_000


def interval(errors: np.ndarray, lengths: np.ndarray) -> list[float] | None:
    """Returns the 95% percentile bootstrap interval of 100 * sum(errors) / sum(lengths). Both are [utterances]."""
    if len(errors) < 2 or not lengths.any():
        return None
    # Utterances with the same counts are interchangeable. Resampling groups of them keeps large test sets fast.
    kinds, sizes = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draw = np.random.default_rng(0)
    parts = [draw.multinomial(len(errors), sizes / len(errors), count) @ kinds for count in _portions(len(kinds))]
    wrong, total = np.concatenate(parts).T
    return np.percentile(100 * wrong[total > 0] / total[total > 0], [2.5, 97.5]).tolist()


def paired_p_value(differences: np.ndarray) -> float:
    """Makes a two-sided permutation test. `differences` is [utterances]: one system's errors minus the other's."""
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    resamples = 10 * RESAMPLES
    positives = np.random.default_rng(0).binomial(counts, 0.5, (resamples, len(counts)))
    totals = (2 * positives - counts) @ sizes
    as_extreme = int((np.abs(totals) >= abs(differences.sum())).sum())
    return (1 + as_extreme) / (1 + resamples)


def _portions(width: int) -> Iterator[int]:
    """Splits the resamples into portions that fit in memory."""
    size = max(1, _MOST_CELLS // width)
    return (min(size, RESAMPLES - start) for start in range(0, RESAMPLES, size))
