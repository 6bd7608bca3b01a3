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
        samples, first, last = read(start, longest), longest // 2, min(longest, total - start - longest // 6)
        window = min(_WINDOW, last - first)
        energy = sliding_window_view(np.square(samples[first:last]), window)[::_HOP].sum(1)
        cut = first + _HOP * int(energy.argmin()) + window // 2
        yield samples[:cut]
        start += cut
    yield read(start, total - start)
