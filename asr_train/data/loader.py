"""Turns lists of rows into batches of audio, in worker processes if asked.

Workers are sent the rows themselves and never touch the index, so their memory does not grow with the corpus.
"""

import atexit
import gc
import os
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from asr_train.audio import reading
from asr_train.audio.augment import Augmenter
from asr_train.core import private_apis
from asr_train.core.batch import Batch, Row
from asr_train.core.problems import Reason
from asr_train.core.signals import STOP_SIGNALS
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.data.requests import Clip, StepBatch, StepRequest

_ROUNDING_SAMPLES = SAMPLE_RATE // 100  # by which resampling may miss the planned length


class _Reader(Dataset[StepBatch]):
    def __init__(self, augmenter: Augmenter | None, cache_bytes: float) -> None:
        self.augmenter, self.free_bytes = augmenter, cache_bytes
        self.cache: dict[tuple[AudioRef, float], np.ndarray] = {}

    def __getitem__(self, request: StepRequest) -> StepBatch:
        batches, skipped, threads = [], list(request.skipped), torch.get_num_threads()
        # Without workers, torch's threads would idle while the audio is decoded. A worker has one thread.
        with ThreadPoolExecutor(threads) as pool:
            for spec in request.micro_batches:
                results = (pool.map if threads > 1 else map)(self._samples_or_error, spec.clips)
                waveforms, rows = [], []
                for clip, samples in zip(spec.clips, list(results), strict=True):
                    if isinstance(samples, reading.AudioError):
                        skipped.append(samples.as_problem(clip.row.utterance.id))
                        continue
                    self._keep(clip, samples)
                    augmented = self.augmenter(samples, clip.row.seed) if self.augmenter else samples
                    waveforms.append(torch.from_numpy(augmented))
                    rows.append(clip.row)
                batches.append(Batch.of(waveforms, rows, spec.seed, request.step))
        return StepBatch(batches, skipped, request.step, request.ends_epoch)

    def _samples_or_error(self, clip: Clip) -> np.ndarray | reading.AudioError:
        if _key(clip) in self.cache:
            return self.cache[_key(clip)]
        try:
            return read_row(clip.row, clip.speed)
        except reading.AudioError as error:
            return error

    def _keep(self, clip: Clip, samples: np.ndarray) -> None:
        """Caches the first clips that fit. An epoch visits every clip once, so evicting any would gain nothing."""
        if _key(clip) not in self.cache and samples.nbytes <= self.free_bytes:
            self.cache[_key(clip)] = samples
            self.free_bytes -= samples.nbytes


def _key(clip: Clip) -> tuple[AudioRef, float]:
    return clip.row.utterance.audio, clip.speed


def read_row(row: Row, speed: float = 1.0) -> np.ndarray:
    """Exactly the planned number of samples."""
    samples = reading.load(row.utterance.audio, speed)
    if abs(len(samples) - row.samples) > _ROUNDING_SAMPLES:
        lengths = f"{len(samples) / SAMPLE_RATE:.2f} s, not {row.samples / SAMPLE_RATE:.2f} s"
        raise reading.AudioError(Reason.AUDIO_CHANGED, f"{row.utterance.audio.place} gives {lengths}")
    return samples[: row.samples] if len(samples) >= row.samples else np.pad(samples, (0, row.samples - len(samples)))


def read_part(row: Row, start: int, count: int) -> np.ndarray:
    """`count` samples from sample `start` of a row, by seeking."""
    audio = row.utterance.audio
    part = audio._replace(start=audio.start + start / SAMPLE_RATE, duration=count / SAMPLE_RATE)
    return read_row(Row(row.utterance._replace(audio=part), count))


@contextmanager
def loading(
    requests: Iterable[StepRequest],
    workers: int = 0,
    augmenter: Augmenter | None = None,
    pin: bool = False,
    keep_bytes: float = 0,
) -> Iterator[Iterator[StepBatch]]:
    loader = DataLoader(
        _Reader(augmenter, keep_bytes / max(workers, 1)),
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_set_up_worker,
        generator=torch.Generator(),  # without one, making the iterator would draw from the default generator
    )
    iterator: Any = iter(loader)
    try:
        yield iterator
    finally:
        if workers:
            private_apis.stop_loader_workers(iterator)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _set_up_worker(_worker: int) -> None:
    gc.freeze()  # a collection would write to, and so copy, every page of objects shared with the trainer
    # A spawned worker would abort while its interpreter shuts down under the thread that sends batches.
    atexit.register(os._exit, 0)
    # A signal to the whole process group must leave the workers alive until the trainer has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
