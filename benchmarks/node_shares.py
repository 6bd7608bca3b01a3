"""Prints what it costs to give an epoch's remote blocks to 8 nodes, for 28 million made-up clips, 35 in a block."""

import time
import tracemalloc

import numpy as np

from asr_train.core.seeds import scramble
from asr_train.data.sampling.partition import Owners

CLIPS, CLIPS_IN_A_BLOCK, WINDOW = 28_000_000, 35, 8_000
NODES = [node for node in range(8) for _ in range(8)]


def main() -> None:
    order = np.random.default_rng(0).permuted(np.arange(CLIPS).reshape(-1, WINDOW), axis=1).ravel()
    blocks, samples = (scramble(0, order // CLIPS_IN_A_BLOCK) >> np.uint64(1)).astype(np.int64), np.full(CLIPS, 200_000)
    started = time.perf_counter()
    Owners(blocks, samples, NODES)
    seconds = time.perf_counter() - started
    tracemalloc.start()
    Owners(blocks, samples, NODES)
    print(f"{seconds:.1f} s, and {tracemalloc.get_traced_memory()[1] / 1e9:.1f} GB at most")


if __name__ == "__main__":
    main()
