"""Reads audio that is longer than a model takes, a piece at a time, cut at its quietest moments."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WINDOW = 3200  # samples over which loudness is judged: longer than the closure of a stop consonant
_HOP = 160


def cut_at_pauses(read: Callable[[int, int], np.ndarray], total: int, longest: int) -> Iterator[np.ndarray]:
    """Pieces of at most `longest` samples that together are the whole. `read(start, count)` gives samples."""
    start = 0
    while total - start > longest:
        # The search ends early enough to leave the last piece a sixth of the longest.
        samples, first, last = read(start, longest), longest // 2, min(longest, total - start - longest // 6)
        window = min(_WINDOW, last - first)
        energy = sliding_window_view(np.square(samples[first:last]), window)[::_HOP].sum(1)
        cut = first + _HOP * int(energy.argmin()) + window // 2
        yield samples[:cut]
        start += cut
    yield read(start, total - start)
