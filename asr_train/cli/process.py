"""What a command does with its process, and a call from Python must not: tunes its allocator, or replaces it."""

import ctypes
import os
import platform
import sys
from pathlib import Path

from asr_train.core.signals import catching, heeded_signals

# glibc's numbers for these settings
_TRIM_THRESHOLD = -1
_MAPPING_THRESHOLD = -3
_MOST_MAPPINGS = -4

_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # torch reads it once, for its first tensor
_KERNELS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LARGEST_KEPT = 16_000_000  # bytes in a block, if huge pages make a new mapping cheap


def relaunch(arguments: list[str], processes: int) -> None:
    """Runs `asr-train ARGUMENTS` in that many processes, and exits with their status. Returns if one will do."""
    from asr_train.run.launcher import run_processes  # which imports torch

    if processes > 1:
        with catching(heeded_signals(), lambda _: None, ignore_afterwards=True) as caught:
            sys.exit(run_processes(["asr_train.cli", *arguments], processes, caught))


def ask_for_huge_pages() -> None:
    """Has torch put large tensors on huge pages, if the kernel gives them and it is not too late."""
    has_them = _KERNELS_HUGE_PAGES.exists() and "[never]" not in _KERNELS_HUGE_PAGES.read_text()
    if has_them and "torch" not in sys.modules:
        os.environ.setdefault(_HUGE_PAGES, "1")


def keep_freed_memory() -> None:
    """Makes glibc keep large blocks. Mapping them again after each release takes a fifth of a step on a CPU.

    The very largest would leave the widest gaps, so they are kept only where there are no huge pages.
    """
    if os.environ.get(_HUGE_PAGES) == "1":
        _tell_glibc({_TRIM_THRESHOLD: 2**31 - 1, _MAPPING_THRESHOLD: _LARGEST_KEPT})
    else:
        _tell_glibc({_TRIM_THRESHOLD: 2**31 - 1, _MOST_MAPPINGS: 0})


def return_freed_memory() -> None:
    """Makes glibc release blocks from 1 MB up. Gathering sharded weights would leave gigabytes of gaps."""
    _tell_glibc({_MAPPING_THRESHOLD: 1 << 20})


def _tell_glibc(settings: dict[int, int]) -> None:
    is_tuned_by_the_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned_by_the_user:
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
