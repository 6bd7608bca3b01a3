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
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from asr_train.audio import reading
from asr_train.audio.augment import Augmenter
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem

CHANGED_AUDIO = "audio changed since it was indexed"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_ROUNDING_SAMPLES = SAMPLE_RATE // 100


@dataclass(frozen=True)
class Hand:
    """The clips of one micro-batch, each with its speed."""

    clips: list[tuple[Row, float]]
    seed: int = 0


@dataclass(frozen=True)
class Work:
    """One rank's part of a step: asked for as `hands`, delivered as `batches`."""

    hands: list[Hand]
    skipped: list[Problem] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    long_rows: list[Row] = field(default_factory=list)  # too long to load whole: see `read_part`
    step: int = 0
    ends_epoch: bool = False

    @property
    def ids(self) -> list[str]:
        return [key for batch in self.batches for key in batch.ids]

    def pin_memory(self) -> "Work":
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


class _Reader(Dataset[Work]):
    def __init__(self, augmenter: Augmenter | None, keep_bytes: float) -> None:
        self.augmenter, self.room = augmenter, keep_bytes
        self.kept: dict[tuple[AudioRef, float], np.ndarray] = {}

    def __getitem__(self, work: Work) -> Work:
        batches, skipped, threads = [], list(work.skipped), torch.get_num_threads()
        # Without workers, torch's threads would idle while the audio is decoded. A worker has one thread.
        with ThreadPoolExecutor(threads) as pool:
            for hand in work.hands:
                unread = [clip for clip in hand.clips if _key(clip) not in self.kept]
                read = dict(zip(map(_key, unread), (pool.map if threads > 1 else map)(_attempt, unread), strict=True))
                waveforms, rows = [], []
                for row, speed in hand.clips:
                    samples = read[key] if (key := _key((row, speed))) in read else self.kept[key]
                    if isinstance(samples, reading.AudioError):
                        skipped.append(Problem(row.utterance.id, samples.reason, samples.detail))
                        continue
                    self._keep(key, samples)
                    waveforms.append(torch.from_numpy(self.augmenter(samples, row.seed) if self.augmenter else samples))
                    rows.append(row)
                batches.append(Batch.of(waveforms, rows, hand.seed, work.step))
        return replace(work, hands=[], batches=batches, skipped=skipped)

    def _keep(self, key: tuple[AudioRef, float], samples: np.ndarray) -> None:
        """The first clips that fit. Epochs visit all in turn, so evicting any would gain nothing."""
        if key not in self.kept and samples.nbytes <= self.room:
            self.kept[key], self.room = samples, self.room - samples.nbytes


def _key(clip: tuple[Row, float]) -> tuple[AudioRef, float]:
    return clip[0].utterance.audio, clip[1]


def _attempt(clip: tuple[Row, float]) -> np.ndarray | reading.AudioError:
    try:
        return read_row(*clip)
    except reading.AudioError as error:
        return error


def read_row(row: Row, speed: float = 1.0) -> np.ndarray:
    """Exactly the planned number of samples."""
    samples = reading.load(row.utterance.audio, speed)
    if abs(len(samples) - row.samples) > _ROUNDING_SAMPLES:
        lengths = f"{len(samples) / SAMPLE_RATE:.2f} s, not {row.samples / SAMPLE_RATE:.2f} s"
        raise reading.AudioError(CHANGED_AUDIO, f"{row.utterance.audio.place} gives {lengths}")
    return samples[: row.samples] if len(samples) >= row.samples else np.pad(samples, (0, row.samples - len(samples)))


def read_part(row: Row, start: int, count: int) -> np.ndarray:
    """`count` samples from sample `start` of a row, by seeking."""
    audio = row.utterance.audio
    part = audio._replace(start=audio.start + start / SAMPLE_RATE, duration=count / SAMPLE_RATE)
    return read_row(Row(row.utterance._replace(audio=part), count))


@contextmanager
def loading(
    requests: Iterable[Work],
    workers: int = 0,
    augmenter: Augmenter | None = None,
    pin: bool = False,
    keep_bytes: float = 0,
) -> Iterator[Iterator[Work]]:
    loader = DataLoader(
        _Reader(augmenter, keep_bytes / max(workers, 1)),
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_set_up_worker,
        generator=torch.Generator(),  # or making the iterator would draw from the global one
    )
    iterator: Any = iter(loader)
    try:
        yield iterator
    finally:
        if workers:
            iterator._shutdown_workers()


def _unchanged(work: Any) -> Any:
    return work


def _set_up_worker(_worker: int) -> None:
    gc.freeze()  # a collection would write to, and so copy, every page of objects shared with the trainer
    # A spawned worker would abort while its interpreter shuts down under the thread that sends batches.
    atexit.register(os._exit, 0)
    # A signal to the whole process group must leave the workers alive until the trainer has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
