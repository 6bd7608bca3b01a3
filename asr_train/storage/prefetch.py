"""Fills the block cache in threads, ahead of those who read from it. A failure is left for the reader to meet."""

import errno
import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from asr_train.core.utterance import AudioRef
from asr_train.storage import block_cache
from asr_train.storage.clients import UNREACHABLE
from asr_train.storage.pieces import BLOCK_BYTES, Piece, piece_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 16
_THREADS_FOR_LARGE = 4  # a row group is decoded in memory
_MOST_AHEAD = 2048  # clips
_MOST_OF_THE_CACHE = 0.8  # a share of its size, as is the next
_TOUCH_EVERY = 0.02
_MOST_ADDED = 8  # items at a time, so that the first is not kept waiting
_SOON = 16_384  # a piece that is fetched again within so many clips counts as a repeat
_MOST_REPEATS = 20  # before a warning
_USUAL_WAIT = 2.0  # seconds, as is the next
_TICK = 0.25


def prefetched(
    items: Iterable[T],
    pieces_of: Callable[[T], Iterable[Piece | None]],
    while_waiting: Callable[[], None] | None = None,
) -> Generator[T, None, None]:
    """Yields each item once its pieces are there. Items that need none are passed on without looking ahead."""
    pending: deque[tuple[T, list[Piece]]] = deque()
    with closing(_Fetcher(while_waiting)) as fetcher:
        upcoming = ((item, list(filter(None, pieces_of(item)))) for item in items)
        held_back = None
        while True:
            for _ in range(_MOST_ADDED):
                looks_further = len(pending) < _MOST_AHEAD and 0 < fetcher.clips_ahead < _MOST_AHEAD
                if pending and not looks_further:
                    break
                held_back = held_back or next(upcoming, None)
                if held_back is None:
                    break
                _, pieces = held_back
                if pending and not fetcher.has_room_for(pieces):
                    break
                fetcher.start(pieces)
                pending.append(held_back)
                held_back = None
            if not pending:
                return
            item, pieces = pending.popleft()
            fetcher.finish(pieces)
            yield item


def in_one_pass(items: Iterable[T], audio_of: Callable[[T], AudioRef | None]) -> Iterator[T]:
    """Yields the items of a corpus whose clips are read one after another, each once its audio is there."""

    def pieces_of(item: T) -> list[Piece | None]:
        ref = audio_of(item)
        if ref is None:
            return []
        return [piece_of(ref, with_neighbours=True)]

    return prefetched(items, pieces_of)


class _DaemonPool:
    """A thread pool that cannot keep a process from ending, as Python's own does while a request of its hangs."""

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


class _Fetcher:
    """Fetches pieces in threads, and counts those that are ahead of the reader."""

    def __init__(self, while_waiting: Callable[[], None] | None) -> None:
        self.while_waiting = while_waiting
        self.is_closed = False
        self.small = _DaemonPool(_THREADS)
        self.large = _DaemonPool(_THREADS_FOR_LARGE)
        self.jobs: dict[int, tuple[Piece, Future[bool]]] = {}  # by key, as are the next two
        self.uses: Counter[int] = Counter()
        self.fetched_at: dict[int, int] = {}  # how many clips were done by then
        self.clips_ahead = 0
        self.bytes_ahead = 0
        self.bytes_since_touch = 0
        self.clips_done = 0
        self.repeats = 0

    def has_room_for(self, pieces: list[Piece]) -> bool:
        new = {piece.key: piece.size for piece in pieces if piece.key not in self.jobs}
        return self.bytes_ahead + sum(new.values()) <= _MOST_OF_THE_CACHE * block_cache.limit()

    def start(self, pieces: list[Piece]) -> None:
        self.clips_ahead += len(pieces)
        for piece in pieces:
            if piece.key not in self.jobs:
                self.bytes_ahead += piece.size
                self._keep_what_is_ahead(piece.size)
                self._submit(piece)
            self.uses[piece.key] += 1

    def finish(self, pieces: list[Piece]) -> None:
        """Waits for these pieces. If one of them met an outage, all that did are tried again."""
        if any(_met_an_outage(self.jobs[piece.key][1]) for piece in pieces):
            failed = [piece for piece, future in self.jobs.values() if _met_an_outage(future)]
            for piece in failed:
                self._submit(piece)
        futures = {self.jobs[piece.key][1] for piece in pieces}
        seconds = _USUAL_WAIT
        while futures and wait(futures, seconds).not_done:
            seconds = _TICK
            if self.while_waiting:
                self.while_waiting()
        self.clips_ahead -= len(pieces)
        self.clips_done += len(pieces)
        for piece in pieces:
            self.uses[piece.key] -= 1
            if not self.uses[piece.key]:
                del self.uses[piece.key]
                _, future = self.jobs.pop(piece.key)
                self.bytes_ahead -= piece.size
                if not future.exception() and future.result():
                    self._note_fetch(piece.key)

    def close(self) -> None:
        self.is_closed = True
        running = [future for _, future in self.jobs.values() if not future.cancel()]
        self.small.close()
        self.large.close()
        wait(running, _USUAL_WAIT)  # a thread that is still decoding when Python exits would crash it

    def _keep_what_is_ahead(self, new_bytes: int) -> None:
        """Marks the pieces that wait for their turn as used, or they would be evicted before those that had it."""
        self.bytes_since_touch += new_bytes
        if self.bytes_since_touch > _TOUCH_EVERY * block_cache.limit():
            self.bytes_since_touch = 0
            block_cache.touch(self.jobs)

    def _submit(self, piece: Piece) -> None:
        pool = self.large if piece.size > 2 * BLOCK_BYTES else self.small
        self.jobs[piece.key] = piece, pool.submit(partial(self._fetch, piece))

    def _fetch(self, piece: Piece) -> bool:
        """Puts a piece into the cache, and returns whether it was not there yet."""
        was_missing = False

        def until_closed() -> Iterator[Any]:
            nonlocal was_missing
            was_missing = True
            for part in piece.fill():
                if self.is_closed:
                    raise CancelledError
                yield part

        block_cache.open_block(piece.key, until_closed).close()
        return was_missing

    def _note_fetch(self, key: int) -> None:
        last_fetch = self.fetched_at.pop(key, None)
        if last_fetch is not None and self.clips_done - last_fetch < _SOON:
            self.repeats += 1
            if self.repeats == _MOST_REPEATS:
                logger.warning(
                    "The same audio is fetched again and again, since the cache cannot hold all that is in use. "
                    "Raise %s, or write the corpus as small shards with `asr-train pack`.",
                    block_cache.SIZE_VARIABLE,
                )
        self.fetched_at[key] = self.clips_done
        if len(self.fetched_at) > _SOON:
            del self.fetched_at[next(iter(self.fetched_at))]


def _met_an_outage(future: Future[bool]) -> bool:
    return future.done() and getattr(future.exception(), "errno", None) in (UNREACHABLE, errno.EACCES)
