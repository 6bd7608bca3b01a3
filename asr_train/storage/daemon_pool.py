"""A thread pool that cannot keep a process from ending, as Python's own does while a request of its hangs."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool:
    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._threads = 0
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((work, future))
        if self._threads < self._most_threads:
            self._threads += 1
            Thread(target=self._serve, daemon=True).start()
        return future

    def close(self) -> None:
        """Each thread ends once no job is left that has not been cancelled."""
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
