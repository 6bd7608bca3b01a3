"""The allocator settings of a command that computes on the CPU. They cannot be undone, so Python callers get none."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MAPPING_THRESHOLD, _MOST_MAPPINGS = -1, -3, -4  # glibc's numbers for these settings


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and mapping them again takes a fifth of a CPU step."""
    _tell_glibc({_TRIM_THRESHOLD: 2**31 - 1, _MOST_MAPPINGS: 0})


def return_freed_memory() -> None:
    """For sharded weights. By default glibc keeps blocks up to 32 MB, and gathering leaves gigabytes of such gaps."""
    _tell_glibc({_MAPPING_THRESHOLD: 1 << 20})


def _tell_glibc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
