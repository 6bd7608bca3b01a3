"""Work over a long stream in several processes, in order and in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import TypeVar

from asr_train.data.loading.workers import Workers

MOST_PROCESSES = 256  # of one kind on one machine

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def loader_workers(on_gpu: bool) -> int:
    """For each rank, by default. On a CPU they would take cores from the model."""
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    if on_gpu:
        return min(max(spare, 1), 8)
    return 0


def map_chunks(work: Callable[[list[T]], R], items: Iterable[T], size: int) -> Iterator[R]:
    stream = iter(items)
    chunks = iter(lambda: list(islice(stream, size)), [])
    first = list(islice(chunks, 2))
    processes = min(usable_cores(), 32)
    if len(first) < 2 or processes == 1:
        yield from map(work, chain(first, chunks))
        return
    with closing(Workers(work, processes)) as workers:
        yield from (result for _, result in workers.map(chain(first, chunks)))
