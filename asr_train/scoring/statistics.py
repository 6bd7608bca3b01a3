"""How far an error rate can be trusted. Utterances are resampled whole, since errors within one come together."""

from collections.abc import Iterator

import numpy as np

RESAMPLES = 2000
_MOST_CELLS = 2_000_000


def interval(errors: np.ndarray, lengths: np.ndarray) -> list[float] | None:
    """The 95% percentile bootstrap interval of 100 * sum(errors) / sum(lengths). Both are [utterances]."""
    if len(errors) < 2 or not lengths.any():
        return None
    # Utterances with the same counts are interchangeable, which makes a large set as quick as a small one.
    kinds, sizes = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draw = np.random.default_rng(0)
    parts = [draw.multinomial(len(errors), sizes / len(errors), count) @ kinds for count in _portions(len(kinds))]
    wrong, total = np.concatenate(parts).T
    return np.percentile(100 * wrong[total > 0] / total[total > 0], [2.5, 97.5]).tolist()


def paired_p_value(differences: np.ndarray) -> float:
    """Two-sided: how often the total differs this much when the systems swap each utterance's errors at random."""
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    resamples = 10 * RESAMPLES
    totals = (2 * np.random.default_rng(0).binomial(counts, 0.5, (resamples, len(counts))) - counts) @ sizes
    return (1 + int((np.abs(totals) >= abs(differences.sum())).sum())) / (1 + resamples)


def _portions(width: int) -> Iterator[int]:
    size = max(1, _MOST_CELLS // width)
    return (min(size, RESAMPLES - start) for start in range(0, RESAMPLES, size))
