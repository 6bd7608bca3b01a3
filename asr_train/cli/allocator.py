"""The allocator settings of a command that computes on the CPU. They cannot be undone, so Python callers get none."""

import ctypes
import os
import platform


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and mapping them again takes a fifth of a CPU step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
