"""Keeps the memory of a run on a CPU from creeping up."""

import ctypes
import platform

import psutil

_TOLERATED_GROWTH = 1.04


class HeapTrimmer:
    """Has glibc give back the gaps in its heap, once they have made the process larger than a step needs.

    Batches differ in shape, so freed blocks seldom fit the next ones. Trimming after every step would be slow, since
    each page must then be mapped again.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._has_glibc = platform.libc_ver()[0] == "glibc"
        self._needed = 0  # the most resident bytes after a step that began without gaps
        self._began_without_gaps = True

    def after_step(self) -> None:
        if not self._has_glibc:
            return
        resident = self._process.memory_info().rss
        if self._began_without_gaps:
            self._needed = max(self._needed, resident)
            self._began_without_gaps = False
        elif resident > _TOLERATED_GROWTH * self._needed:
            ctypes.CDLL(None).malloc_trim(0)
            self._began_without_gaps = True
