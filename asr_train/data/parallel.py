"""Work over a long stream in several processes, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def loader_workers(on_gpu: bool) -> int:
    """For each rank, by default. On a CPU they would take cores from the model."""
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return min(max(spare, 1), 8) if on_gpu else 0


def map_chunks(work: Callable[[list[T]], R], items: Iterable[T], size: int) -> Iterator[R]:
    stream = iter(items)
    chunks = iter(lambda: list(islice(stream, size)), [])
    first = list(islice(chunks, 2))
    processes = min(usable_cores(), 32)
    if len(first) < 2 or processes == 1:
        yield from map(work, chain(first, chunks))
        return
    with ProcessPoolExecutor(processes) as pool:
        pending: deque[Future[R]] = deque()
        for chunk in chain(first, chunks):
            pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
