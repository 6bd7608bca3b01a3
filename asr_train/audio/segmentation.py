"""Cuts audio that is longer than a model takes into segments, at its quietest moments."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

ReadSamples = Callable[[int, int], np.ndarray]  # takes the first sample and the number of samples

_WINDOW = 3200  # loudness is judged over 0.2 s, which is longer than the closure of a stop consonant
_HOP = 160


def cut_at_pauses(read: ReadSamples, total: int, longest: int) -> Iterator[np.ndarray]:
    """Segments of at most `longest` samples that together make the whole. One is in memory at a time."""
    start = 0
    while total - start > longest:
        # The cut is sought in the second half, but early enough to leave the last segment a sixth of the longest.
        samples = read(start, longest)
        cut = quietest(samples, longest // 2, min(longest, total - start - longest // 6))
        yield samples[:cut]
        start += cut
    yield read(start, total - start)


def quietest(samples: np.ndarray, first: int, last: int) -> int:
    """The middle of the quietest stretch between two samples."""
    window = min(_WINDOW, last - first)
    energy = sliding_window_view(np.square(samples[first:last]), window)[::_HOP].sum(1)
    return first + _HOP * int(energy.argmin()) + window // 2


def part_of(samples: np.ndarray, start: int, count: int) -> np.ndarray:
    """With its first argument bound, a `ReadSamples` for audio in memory."""
    return samples[start : start + count]
