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
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from asr_train.core.errors import UserError
from asr_train.core.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 2  # items for each worker
_MOST_DEATHS = 5  # over one item


class _Died(Exception):
    pass


class Workers(Generic[T, R]):
    def __init__(self, work: Callable[[T], R], count: int, receive: Callable[[R], R] = lambda result: result) -> None:
        """`receive` is applied to each result as it arrives, in a thread of this process."""
        self.work = work
        self.receive = receive
        self.workers = [_Worker(work, receive) for _ in range(count)]

    def map(self, items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Each item with its result. The first items are sent at once, so the workers do not wait to be asked."""
        jobs = ((number, item, self.workers[number].submit(item)) for item, number in self._in_turn(items))
        return self._results(deque(islice(jobs, _AHEAD * len(self.workers))), jobs)

    def close(self) -> None:
        for worker in self.workers:
            worker.dismiss()
        for worker in self.workers:
            worker.join()

    def _in_turn(self, items: Iterable[T]) -> Iterator[tuple[T, int]]:
        return zip(items, cycle(range(len(self.workers))))

    def _results(self, pending: deque[Any], jobs: Iterator[Any]) -> Iterator[tuple[T, R]]:
        deaths = 0
        while pending:
            number, item, future = pending[0]
            try:
                result = future.result()
            except _Died:
                deaths += 1
                self._replace(number, deaths)
                pending = deque(
                    (n, each, self.workers[n].submit(each) if n == number else old) for n, each, old in pending
                )
                continue
            deaths = 0
            pending.popleft()
            pending.extend(islice(jobs, 1))
            yield item, result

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
        """Returns its exit status."""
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
            self.pipe.send([item])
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
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while message := pipe.recv():
            try:
                pipe.send((work(*message), None))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                pipe.send((None, error))
