"""Turns lists of rows into batches of audio, in worker processes if asked.

Workers are sent the rows themselves and never touch the index, so their memory does not grow with the corpus.
"""

from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, repeat

import numpy as np
import torch

from asr_train.audio import reading
from asr_train.audio.augment import Augmenter
from asr_train.audio.levels import audible
from asr_train.audio.reading import load_measured
from asr_train.core.batch import Batch, Featuriser, Row
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem
from asr_train.data.loading.workers import Workers
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepBatch, StepRequest
from asr_train.storage.pieces import Piece, block_id, piece_of
from asr_train.storage.prefetch import prefetched
from asr_train.storage.retries import RetryPolicy


class _Reader:
    def __init__(self, augmenter: Augmenter | None, featuriser: Featuriser | None, cache_bytes: float) -> None:
        self.featuriser = featuriser
        self.augmenter = augmenter
        self.free_bytes = cache_bytes
        self.cache: dict[tuple[AudioRef, float], np.ndarray] = {}

    def read(self, request: StepRequest, gone: Container[str]) -> StepBatch:
        """Reads a step's audio. Raises `Unavailable` for a clip that is away, unless its path is `gone`.

        Such a clip is skipped, as is one that does not decode.
        """
        batches = []
        skipped: list[Problem] = []
        for spec in request.micro_batches:
            results = iter(self._read_pieces(spec, gone))
            waveforms = []
            rows = []
            for clip in spec.clips:
                example = self._example(clip, list(islice(results, len(clip.pieces))), skipped)
                if example is None:
                    continue
                row, samples = example
                if self.augmenter:
                    load = partial(_added_recording, gone, row.utterance.id, skipped)
                    samples = self.augmenter(samples, row.seed, load)
                waveforms.append(torch.from_numpy(samples))
                rows.append(row)
            batch = Batch.of(waveforms, rows, spec.seed, request.step, spec.most_rows)
            if rows:
                batch = batch.with_inputs(self.featuriser)
            batches.append(batch)
        return StepBatch(batches, skipped, request.step, request.ends_epoch)

    def read_in_worker(self, request: StepRequest) -> StepBatch | None:
        """Reads a step. None leaves it to the main process, which can wait for audio without seeming hung."""
        torch.set_num_threads(1)
        try:
            return self.read(request, gone=())
        except reading.Unavailable:
            return None

    def _read_pieces(self, spec: MicroBatchSpec, gone: Container[str]) -> list[np.ndarray | Problem]:
        read = partial(self._samples_or_problem, gone)
        threads = torch.get_num_threads()
        if threads == 1:
            return [read(piece) for piece in spec.pieces]
        with ThreadPoolExecutor(threads) as pool:  # without workers, torch's cores would idle meanwhile
            return list(pool.map(read, spec.pieces))

    def _example(
        self, clip: ClipRequest, results: list[np.ndarray | Problem], skipped: list[Problem]
    ) -> tuple[Row, np.ndarray] | None:
        """The clip's row and samples, from the results for its pieces. Their problems are added to `skipped`."""
        audio: list[np.ndarray | None] = []
        for piece, result in zip(clip.pieces, results, strict=True):
            if isinstance(result, Problem):
                seconds = piece.row.samples / SAMPLE_RATE / max(len(piece.row.ids), 1)
                skipped += [result._replace(id=key, seconds=seconds) for key in piece.row.ids]
                audio.append(None)
            else:
                self._keep(piece, result)
                audio.append(result)
        if clip.join:
            return clip.join(audio)
        if audio[0] is None:
            return None
        return clip.row, audio[0]

    def _samples_or_problem(self, gone: Container[str], clip: ClipRequest) -> np.ndarray | Problem:
        if _key(clip) in self.cache:
            return self.cache[_key(clip)]
        try:
            return audible(read_row(clip.row, clip.speed))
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
    """The error as a problem to report. One that may pass is raised again, so that the loader waits for the audio."""
    if isinstance(error, reading.Unavailable) and error.path not in gone:
        error.args = (f"{key}: {error}",)
        raise error
    return error.as_problem(key)


def read_row(row: Row, speed: float = 1.0) -> np.ndarray:
    """The row's audio, with exactly the planned number of samples."""
    return reading.load_exactly(row.utterance.audio, row.samples, speed)


def read_part(row: Row, start: int, count: int) -> np.ndarray:
    """A part of the row's audio, read by seeking: `count` samples from sample `start`."""
    return reading.load_part(row.utterance.audio, start, count)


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
    """Gives the loaded steps in order. They are the same with any number of workers.

    `keep_bytes` of decoded audio stay in memory for later epochs. `featuriser` makes each batch's `inputs`.
    """
    waiting = retry_policy or RetryPolicy()
    reader = _Reader(augmenter, featuriser, 0 if workers else keep_bytes)
    gpu = torch.cuda.current_device() if pin else None

    def read_here(request: StepRequest) -> StepBatch:
        loaded = waiting.until_available(partial(reader.read, request, waiting.gone))
        return _pinned(loaded, gpu)

    def receive(loaded: StepBatch | None) -> StepBatch | None:
        if loaded is None:
            return None
        batches = [_with_own_featuriser(batch, featuriser) for batch in loaded.batches]
        return _pinned(replace(loaded, batches=batches), gpu)

    with ExitStack() as stack:
        requests = stack.enter_context(closing(prefetched(requests, _pieces_of, waiting.while_waiting)))
        results: Iterator[tuple[StepRequest, StepBatch | None]] = zip(requests, repeat(None))
        if workers:
            work = _Reader(augmenter, featuriser, keep_bytes / workers).read_in_worker
            pool: Workers[StepRequest, StepBatch | None] = Workers(work, workers, receive)
            stack.callback(pool.close)
            results = pool.map(requests)
        yield (loaded or read_here(request) for request, loaded in results)


def _with_own_featuriser(batch: Batch, featuriser: Featuriser | None) -> Batch:
    """The batch from a worker, with its inputs marked as made by this process's featuriser."""
    if batch.inputs is None:
        return batch
    return replace(batch, inputs=replace(batch.inputs, featuriser=featuriser))


def _pieces_of(request: StepRequest) -> Iterator[Piece | None]:
    return (piece_of(ref, block_id(ref) in request.blocks) for ref in request.audio)


def _pinned(loaded: StepBatch, gpu: int | None) -> StepBatch:
    if gpu is None:
        return loaded
    torch.cuda.set_device(gpu)  # a new thread would start CUDA on the first GPU
    return loaded.pin_memory()
