"""Shares one model among requests: short clips go in batches, and all else takes turns with those.

One thread runs the model, a batch at a time. Each batch of clips, long file and stream has a thread of its own, which
hands its batches to that one. So a long file gives way after each of its batches.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from asr_train.core.batch import Batch
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel
from asr_train.inference.transcript import Transcript
from asr_train.serving.wishes import Wishes

T = TypeVar("T")

_GATHERING = 0.01  # seconds for which a batch waits for the requests that come with its first
_LONG_FILES_AT_ONCE = 4


class _Waiting(NamedTuple):
    samples: np.ndarray
    wishes: Wishes
    transcriber: Transcriber
    result: asyncio.Future[Transcript]


def thread_with_all_cores() -> Executor:
    """Starts the model's thread, and leaves torch one core in every other. Call it before anything is computed.

    If a second thread had OpenMP's workers too, they would all sleep between operators, and waking them is slow.
    """
    executor = ThreadPoolExecutor(1, "model")
    executor.submit(torch.get_num_threads).result()  # a thread keeps the number that it first reads
    torch.set_num_threads(1)
    return executor


class Scheduler:
    def __init__(self, opened: OpenModel, most_streams: int, model_thread: Executor) -> None:
        self._opened = opened
        self._stream_threads = ThreadPoolExecutor(most_streams, "stream")
        self._model_thread = model_thread
        self._batch_thread = ThreadPoolExecutor(1, "batch")
        self._long_threads = ThreadPoolExecutor(_LONG_FILES_AT_ONCE, "long")
        self._waiting: list[_Waiting] = []
        self._batching: asyncio.Task[None] | None = None

    async def short_clip(self, samples: np.ndarray, wishes: Wishes, transcriber: Transcriber) -> Transcript:
        waiting = _Waiting(samples, wishes, transcriber, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if not self._batching or self._batching.done():
            self._batching = asyncio.create_task(self._run_batches())
        try:
            return await waiting.result
        finally:
            self._waiting = [each for each in self._waiting if each is not waiting]

    async def long_work(self, work: Callable[[OpenModel], T]) -> T:
        with self.turns() as opened:
            return await asyncio.wrap_future(self._long_threads.submit(work, replace(opened, room=0)))

    async def short_work(self, work: Callable[[OpenModel], T]) -> T:
        with self.turns() as opened:
            return await asyncio.wrap_future(self._batch_thread.submit(work, opened))

    async def stream_step(self, step: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._stream_threads.submit(step, *arguments))

    @contextmanager
    def turns(self) -> Iterator[OpenModel]:
        """Yields the model for a thread to use. Afterwards, that thread's work stops at its next batch."""
        has_ended = threading.Event()
        try:
            yield self._taking_turns(self._opened, has_ended)
        finally:
            has_ended.set()

    def _taking_turns(self, opened: OpenModel, has_ended: threading.Event) -> OpenModel:
        def forward(compute: Any, batch: Batch) -> Any:
            if has_ended.is_set():
                raise CancelledError
            return self._model_thread.submit(opened.forward, compute, batch).result()

        def reopen(**settings: Any) -> OpenModel:
            return self._taking_turns(opened.reopen(**settings), has_ended)

        return replace(opened, forward=forward, reopen=reopen)

    async def _run_batches(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHERING)
            batch = [each for each in self._waiting if each.wishes == self._waiting[0].wishes]
            self._waiting = [each for each in self._waiting if each.wishes != batch[0].wishes]
            if batch:
                await self._run_batch(batch)

    async def _run_batch(self, batch: list[_Waiting]) -> None:
        clips = [each.samples for each in batch]
        transcriber = batch[0].transcriber
        try:
            found = await self.short_work(lambda opened: opened.transcribe_clips(clips, transcriber, are_related=False))
        except Exception as error:
            for each in batch:
                if len(batch) > 1:  # one clip's fault must not be the others'
                    await self._run_batch([each])
                elif not each.result.done():
                    each.result.set_exception(error)
            return
        for each, (transcript, _) in zip(batch, found, strict=True):
            if not each.result.done():
                each.result.set_result(transcript)
