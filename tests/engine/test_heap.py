"""A process that keeps its freed memory does not grow with the gaps in it."""

import platform
import sys

import pytest

from tests.support.harness import finish, program

# Each step takes 100 MB. The heap cannot use its blocks again, since they grow and a small one stays behind each.
STEPS = """
import sys
import numpy as np
import psutil
from asr_train.cli.process import keep_freed_memory
from asr_train.engine.heap import HeapTrimmer

keep_freed_memory()
heap, staying, peaks = HeapTrimmer(), [], []
for step in range(8):
    blocks = []
    for _ in range(20):
        blocks.append(np.ones(5_000_000 + 50_000 * step, np.uint8))
        staying.append(np.empty(6_000_000, np.uint8))  # never touched, so it takes no memory
    peaks.append(psutil.Process().memory_info().rss >> 20)
    del blocks
    if sys.argv[1] == "trimmed":
        heap.after_step()
print(max(peaks) - peaks[0])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_gaps_are_given_back():
    def growth(way):
        without_huge_pages = {"NUMPY_MADVISE_HUGEPAGE": "0"}
        return int(finish(program(sys.executable, "-c", STEPS, way, env=without_huge_pages)).succeeded().out)

    assert growth("trimmed") < growth("as it is") / 3


LARGE_TENSOR = """
import os, psutil
from asr_train.cli.process import ask_for_huge_pages, keep_freed_memory

ask_for_huge_pages()
import torch

keep_freed_memory()
before = psutil.Process().memory_info().rss
torch.ones(25_000_000)
print(os.environ.get("THP_MEM_ALLOC_ENABLE"), psutil.Process().memory_info().rss - before > 50_000_000)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
@pytest.mark.parametrize("setting", [{}, {"THP_MEM_ALLOC_ENABLE": "0"}])
def test_the_largest_blocks_are_kept_only_without_huge_pages(setting):
    huge_pages, is_kept = finish(program(sys.executable, "-c", LARGE_TENSOR, env=setting)).succeeded().out.split()
    assert (huge_pages == "1") != (is_kept == "True")
    assert not setting or is_kept == "True"
