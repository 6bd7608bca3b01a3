"""Worker processes that give their results in order. One that dies is started again, and none outlives its parent.

Each has a pipe of its own. torch's DataLoader and Python's pools share a queue, which a killed worker can leave locked.
"""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from asr_train.core.errors import UserError
from asr_train.core.signals import STOP_SIGNALS
from asr_train.storage import clients

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

MOST_PROCESSES = 256  # of one kind on one machine
_AHEAD = 2  # items for each worker
_MOST_DEATHS = 5  # over one item


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def loader_workers(on_gpu: bool) -> int:
    """The default number of loader workers for each rank. On a CPU they would take cores from the model."""
    if not on_gpu:
        return 0
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return min(max(spare, 1), 8)


def map_chunks(work: Callable[[list[T]], R], items: Iterable[T], size: int) -> Generator[R, None, None]:
    """The results of `work` for each chunk of a long stream, from several processes and in bounded memory."""
    stream = iter(items)
    chunks = iter(lambda: list(islice(stream, size)), [])
    first = list(islice(chunks, 2))
    processes = min(usable_cores(), 32)
    if len(first) < 2 or processes == 1:
        yield from map(work, chain(first, chunks))
        return
    with closing(Workers(work, processes)) as workers:
        for _, result in workers.map(chain(first, chunks)):
            yield result


class _Died(Exception):
    pass


class _Job(NamedTuple):
    worker: int
    item: Any
    future: Future[Any]


class Workers(Generic[T, R]):
    def __init__(self, work: Callable[[T], R], count: int, receive: Callable[[R], R] = lambda result: result) -> None:
        """`receive` is applied to each result as it arrives, in a thread of this process."""
        self.work = work
        self.receive = receive
        self.workers = [_Worker(work, receive) for _ in range(count)]

    def map(self, items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Each item with its result. The first items are sent at once, so the workers do not wait to be asked."""
        jobs = map(self._submit, cycle(range(len(self.workers))), items)
        pending = deque(islice(jobs, _AHEAD * len(self.workers)))
        return self._results(pending, jobs)

    def close(self) -> None:
        for worker in self.workers:
            worker.dismiss()
        for worker in self.workers:
            worker.join()

    def _submit(self, worker: int, item: T) -> _Job:
        return _Job(worker, item, self.workers[worker].submit(item))

    def _results(self, pending: deque[_Job], jobs: Iterator[_Job]) -> Iterator[tuple[T, R]]:
        deaths = 0
        while pending:
            oldest = pending[0]
            try:
                result = oldest.future.result()
            except _Died:
                deaths += 1
                self._replace(oldest.worker, deaths)
                for place, job in enumerate(list(pending)):
                    if job.worker == oldest.worker:
                        pending[place] = self._submit(job.worker, job.item)
                continue
            deaths = 0
            pending.popleft()
            pending.extend(islice(jobs, 1))
            yield oldest.item, result

    def _replace(self, number: int, deaths: int) -> None:
        self.workers[number].dismiss()
        status = self.workers[number].join()
        if deaths >= _MOST_DEATHS:
            raise UserError(
                f"A worker process died {deaths} times over the same audio, last with status {status}. "
                "If memory ran out, use fewer workers."
            )
        if status != -signal.SIGTERM:  # that one is sent to a whole job, which says so itself
            logger.warning("A worker process died with status %s, and is started again.", status)
        self.workers[number] = _Worker(self.work, self.receive)


class _Worker:
    def __init__(self, work: Callable[[Any], Any], receive: Callable[[Any], Any]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=_serve, args=(work, theirs, self.pipe), daemon=True)
        with clients.idle():
            self.process.start()
        theirs.close()
        self.receive = receive
        self.thread = ThreadPoolExecutor(1, "worker")
        self.dismissed = False

    def submit(self, item: Any) -> Future[Any]:
        return self.thread.submit(self._ask, item)

    def dismiss(self) -> None:
        if not self.dismissed:
            self.dismissed = True
            with suppress(RuntimeError):  # at the interpreter's exit
                self.thread.submit(self.pipe.send, None)

    def join(self) -> int | None:
        """Waits for it to end, or kills it, and returns its exit status."""
        self.process.join(2)
        self.process.kill()
        self.process.join()
        self.thread.shutdown()
        self.pipe.close()
        return self.process.exitcode

    def _ask(self, item: Any) -> Any:
        if self.dismissed:
            return None
        try:
            self.pipe.send([item])  # in a list, since a bare None ends the worker
            result, error = self.pipe.recv()
        except (EOFError, OSError, multiprocessing.ProcessError) as lost:
            raise _Died from lost
        if error:
            raise error
        return self.receive(result)


def _serve(work: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that the pipe ends when the parent does
    gc.freeze()  # a collection would write to, and so copy, every page of objects shared with the parent
    atexit.register(os._exit, 0)  # a spawned one could abort while its interpreter shuts down under torch's threads
    for number in STOP_SIGNALS:  # a signal to the whole process group is the parent's to act on
        action = signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN
        signal.signal(number, action)
    with suppress(EOFError, ConnectionError):
        for (item,) in iter(pipe.recv, None):
            try:
                pipe.send((work(item), None))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                pipe.send((None, error))
