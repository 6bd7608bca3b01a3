"""Turns lists of rows into batches of audio, in worker processes if asked.

Workers are sent the rows themselves and never touch the index, so their memory does not grow with the corpus.
"""

from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
import torch

from asr_train.audio import reading
from asr_train.audio.augment import Augmenter
from asr_train.audio.faults import load_measured
from asr_train.core.batch import Batch, Featuriser, Row
from asr_train.core.problems import Problem
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.data.loading.workers import Workers
from asr_train.data.retries import RetryPolicy
from asr_train.data.sampling.requests import ClipRequest, StepBatch, StepRequest
from asr_train.storage.pieces import Piece, block_id, piece_of
from asr_train.storage.prefetch import prefetched


class _Reader:
    def __init__(self, augmenter: Augmenter | None, featuriser: Featuriser | None, cache_bytes: float) -> None:
        self.featuriser = featuriser
        self.augmenter = augmenter
        self.free_bytes = cache_bytes
        self.cache: dict[tuple[AudioRef, float], np.ndarray] = {}

    def read(self, request: StepRequest, gone: Container[str]) -> StepBatch:
        """Raises `Unavailable` unless the path is `gone`. Such a clip, and one that does not decode, is skipped."""
        batches = []
        skipped = list(request.skipped)
        threads = torch.get_num_threads()
        # Without workers, torch's threads would idle while the audio is decoded. A worker has one thread.
        with ThreadPoolExecutor(threads) as pool:
            for spec in request.micro_batches:
                pieces = [piece for clip in spec.clips for piece in clip.pieces]
                results = list((pool.map if threads > 1 else map)(partial(self._samples_or_problem, gone), pieces))
                waveforms = []
                rows = []
                taken = 0
                for clip in spec.clips:
                    own = results[taken : taken + len(clip.pieces)]
                    taken = taken + len(clip.pieces)
                    found = self._example(clip, own, skipped)
                    if found:
                        row, samples = found
                        if self.augmenter:
                            load = partial(_added_recording, gone, row.utterance.id, skipped)
                            samples = self.augmenter(samples, row.seed, load)
                        waveforms.append(torch.from_numpy(samples))
                        rows.append(row)
                batch = Batch.of(waveforms, rows, spec.seed, request.step, spec.most_rows)
                batches.append(batch.with_inputs(self.featuriser))
        return StepBatch(batches, skipped, request.step, request.ends_epoch)

    def read_in_worker(self, request: StepRequest) -> StepBatch | None:
        """None leaves the request to the main process, which can wait without seeming hung."""
        torch.set_num_threads(1)
        try:
            return self.read(request, gone=())
        except reading.Unavailable:
            return None

    def _example(
        self, clip: ClipRequest, results: list[np.ndarray | Problem], skipped: list[Problem]
    ) -> tuple[Row, np.ndarray] | None:
        audio = [None if isinstance(each, Problem) else each for each in results]
        for piece, result in zip(clip.pieces, results, strict=True):
            if not isinstance(result, Problem):
                self._keep(piece, result)
            else:
                skipped += [result._replace(id=key) for key in piece.row.ids]
        if clip.join:
            return clip.join(audio)
        if audio[0] is None:
            return None
        return (clip.row, audio[0])

    def _samples_or_problem(self, gone: Container[str], clip: ClipRequest) -> np.ndarray | Problem:
        if _key(clip) in self.cache:
            return self.cache[_key(clip)]
        try:
            return read_row(clip.row, clip.speed)
        except reading.AudioError as error:
            return _lasting_problem(error, gone, clip.row.utterance.id)

    def _keep(self, clip: ClipRequest, samples: np.ndarray) -> None:
        """Caches the first clips that fit. An epoch visits every clip once, so evicting any would gain nothing."""
        if _key(clip) not in self.cache and samples.nbytes <= self.free_bytes:
            self.cache[_key(clip)] = samples
            self.free_bytes -= samples.nbytes


def _key(clip: ClipRequest) -> tuple[AudioRef, float]:
    return clip.row.utterance.audio, clip.speed


def _added_recording(
    gone: Container[str], key: str, problems: list[Problem], ref: AudioRef, samples: int
) -> np.ndarray | None:
    """Noise or a room for the utterance `key`, which is trained on even if it must go without."""
    try:
        return load_measured(ref, samples)
    except reading.AudioError as error:
        problem = _lasting_problem(error, gone, key)
        problems.append(problem._replace(detail=f"it was not augmented with {problem.detail}", unusable=False))
        return None


def _lasting_problem(error: reading.AudioError, gone: Container[str], key: str) -> Problem:
    if isinstance(error, reading.Unavailable) and error.path not in gone:
        error.args = (f"{key}: {error}",)
        raise error
    return error.as_problem(key)


def read_row(row: Row, speed: float = 1.0) -> np.ndarray:
    """Exactly the planned number of samples."""
    samples = load_measured(row.utterance.audio, row.samples, speed)
    if len(samples) >= row.samples:
        return samples[: row.samples]
    return np.pad(samples, (0, row.samples - len(samples)))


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
    retry_policy: RetryPolicy | None = None,
    featuriser: Featuriser | None = None,
) -> Iterator[Iterator[StepBatch]]:
    waiting = retry_policy or RetryPolicy()
    reader = _Reader(augmenter, featuriser, 0 if workers else keep_bytes)
    pinned = partial(_pinned, torch.cuda.current_device()) if pin else lambda loaded: loaded

    def read_here(request: StepRequest) -> StepBatch:
        return pinned(waiting.until_available(partial(reader.read, request, waiting.gone)))

    def receive(loaded: StepBatch | None) -> StepBatch | None:
        if loaded is None:
            return None
        return pinned(replace(loaded, batches=[_credited(batch, featuriser) for batch in loaded.batches]))

    with ExitStack() as stack:
        requests = stack.enter_context(closing(prefetched(requests, _pieces_of, waiting.while_waiting)))
        results: Iterator[tuple[StepRequest, StepBatch | None]] = zip(requests, repeat(None))
        if workers:
            work = _Reader(augmenter, featuriser, keep_bytes / workers).read_in_worker
            pool: Workers[StepRequest, StepBatch | None] = Workers(work, workers, receive)
            stack.callback(pool.close)
            results = pool.map(requests)
        yield (loaded or read_here(request) for request, loaded in results)


def _credited(batch: Batch, featuriser: Featuriser | None) -> Batch:
    """The batch from a worker, with its inputs marked as this process's featuriser's."""
    if batch.inputs is None:
        return batch
    return replace(batch, inputs=replace(batch.inputs, featuriser=featuriser))


def _pieces_of(request: StepRequest) -> Iterator[Piece | None]:
    return (piece_of(ref, block_id(ref) in request.blocks) for ref in request.audio)


def _pinned(gpu: int, loaded: StepBatch) -> StepBatch:
    torch.cuda.set_device(gpu)  # a new thread would start CUDA on the first GPU
    return loaded.pin_memory()
