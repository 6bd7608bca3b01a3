"""Fills the block cache in threads, ahead of those who read from it. A failure is left for the reader to meet."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from asr_train.core.utterance import AudioRef
from asr_train.storage import block_cache
from asr_train.storage.daemon_pool import DaemonPool
from asr_train.storage.pieces import BLOCK_BYTES, Piece, piece_of
from asr_train.storage.stores import UNREACHABLE

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS, _THREADS_FOR_LARGE = 16, 4  # a row group is decoded in memory
_MOST_AHEAD = 2048  # clips
_MOST_OF_THE_CACHE, _TOUCH_EVERY = 0.8, 0.02  # shares of its size
_MOST_ADDED = 8  # items at a time, so that the first is not kept waiting
_SOON, _TOO_OFTEN = 16_384, 20  # a piece that is fetched again within so many clips, so many times, gets a warning
_USUAL_WAIT, _TICK = 2.0, 0.25  # seconds


def prefetched(
    items: Iterable[T],
    pieces_of: Callable[[T], Iterable[Piece | None]],
    while_waiting: Callable[[], None] | None = None,
) -> Generator[T, None, None]:
    """Each item once its pieces are there. Items that need none are passed on without looking ahead."""
    pending: deque[tuple[T, list[Piece]]] = deque()
    with closing(_Fetcher(while_waiting)) as fetcher:
        upcoming = ((item, [*filter(None, pieces_of(item))]) for item in items)
        held_back = None
        while True:
            for _ in range(_MOST_ADDED):
                if pending and not (len(pending) < _MOST_AHEAD and 0 < fetcher.clips_ahead < _MOST_AHEAD):
                    break
                held_back = held_back or next(upcoming, None)
                if held_back is None or (pending and not fetcher.has_room_for(held_back[1])):
                    break
                fetcher.start(held_back[1])
                pending.append(held_back)
                held_back = None
            if not pending:
                return
            item, pieces = pending.popleft()
            fetcher.finish(pieces)
            yield item


def in_one_pass(items: Iterable[T], audio_of: Callable[[T], AudioRef | None]) -> Iterator[T]:
    """For reading the clips of a corpus one after another."""
    return prefetched(items, lambda item: [piece_of(ref, with_neighbours=True)] if (ref := audio_of(item)) else [])


class _Fetcher:
    def __init__(self, while_waiting: Callable[[], None] | None) -> None:
        self.while_waiting = while_waiting
        self.is_closed = False
        self.small = DaemonPool(_THREADS)
        self.large = DaemonPool(_THREADS_FOR_LARGE)
        self.jobs: dict[int, tuple[Piece, Future[bool]]] = {}  # by key, as are the next two
        self.uses: Counter[int] = Counter()
        self.fetched_at: dict[int, int] = {}  # how many clips were done by then
        self.clips_ahead = self.bytes_ahead = self.bytes_since_touch = self.clips_done = self.repeats = 0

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
        if any(_met_an_outage(self.jobs[piece.key][1]) for piece in pieces):
            for piece, _ in [job for job in self.jobs.values() if _met_an_outage(job[1])]:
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
        """Otherwise a piece that waits for its turn would be evicted before one that has just had it."""
        self.bytes_since_touch += new_bytes
        if self.bytes_since_touch > _TOUCH_EVERY * block_cache.limit():
            self.bytes_since_touch = 0
            block_cache.touch(self.jobs)

    def _submit(self, piece: Piece) -> None:
        pool = self.large if piece.size > 2 * BLOCK_BYTES else self.small
        self.jobs[piece.key] = piece, pool.submit(partial(self._fetch, piece))

    def _fetch(self, piece: Piece) -> bool:
        """Returns whether it was not there yet."""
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
        if self.clips_done - self.fetched_at.pop(key, -_SOON) < _SOON:
            self.repeats += 1
            if self.repeats == _TOO_OFTEN:
                logger.warning(
                    "The same audio is fetched again and again, since the cache cannot hold all that is in use. "
                    "Raise %s, or write the corpus as small shards with `asr-train pack`.",
                    block_cache.SIZE_VARIABLE,
                )
        self.fetched_at[key] = self.clips_done
        if len(self.fetched_at) > _SOON:
            del self.fetched_at[next(iter(self.fetched_at))]


def _met_an_outage(future: Future[bool]) -> bool:
    return future.done() and getattr(future.exception(), "errno", None) == UNREACHABLE
