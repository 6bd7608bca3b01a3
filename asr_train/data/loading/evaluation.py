"""Loads audio to be transcribed: every clip once, in batches of similar length, and long ones on demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import ReadSamples, audible
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import DEFAULT_BATCH_SECONDS, SAMPLE_RATE, Problem
from asr_train.data.corpus import Corpus
from asr_train.data.index.table import Index
from asr_train.data.loading.loader import loading, read_part
from asr_train.data.sampling.partition import batches_by_cost
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepRequest, Topology
from asr_train.data.targets import ClipRules, TextEncoder
from asr_train.storage.retries import RetryPolicy

Advance = Callable[[int], object]  # is told of each number of samples that are done

_POOL_OF_CACHED_ROWS = 8192  # are sorted by length at a time, so that what is fetched for them fits in the cache


class Batching(NamedTuple):
    """How a corpus is batched and loaded for decoding."""

    seconds: float = DEFAULT_BATCH_SECONDS  # of audio in a batch, with its padding
    topology: Topology = Topology()
    workers: int = 0
    pin: bool = False
    retry_policy: RetryPolicy | None = None
    room: int = 0  # bytes; a batch gets more than `seconds` if the model knows that more fit in these
    most_cost: int | None = None  # samples that a clip counts for, if it is decoded one window at a time

    def of(self, samples: np.ndarray, rules: ClipRules) -> list[np.ndarray]:
        """The places in `samples` of each batch's clips."""
        costs = rules.cost(samples.astype(np.int64))
        if self.most_cost:
            costs = costs.clip(max=self.most_cost)
        return batches_by_cost(costs, self.seconds * SAMPLE_RATE)


class LongClip(NamedTuple):
    """A clip that the model cannot take whole, and that is read a part at a time."""

    row: Row
    read: ReadSamples  # which may raise an AudioError


class EvaluationBatch(NamedTuple):
    batch: Batch | None  # the clips that the model takes whole; None if this rank has none
    long_clips: list[LongClip]
    unreadable: list[Problem]


def corpus_batches(
    corpus: Corpus,
    rules: ClipRules,
    batching: Batching,
    text_encoder: TextEncoder | None = None,
    needed: np.ndarray | None = None,
    language: str | None = None,
) -> Iterator[EvaluationBatch]:
    """This rank's batches. Every utterance with audio goes to exactly one rank, and all get equally many batches.

    With `text_encoder`, the rows that the model could be trained on get their tokens, and the others a weight of 0.
    With `needed`, a mask over the index, a batch that holds no needed row comes empty and the others are unchanged.
    A `language` takes the place of each row's own.
    """
    index = corpus.index
    usable = np.flatnonzero(corpus.chosen & (index.samples > 0))
    trainable = np.zeros(len(index), bool)
    if text_encoder:
        targets = text_encoder.targets(index)[usable]
        trainable[usable] = rules.fits(index.samples[usable].astype(np.int64), targets["tokens"], targets["repeats"])
    own = _own_batches(index, usable, rules, batching)
    if needed is not None:
        for number, places in enumerate(own):
            if not needed[places].any():
                own[number] = places[:0]
    is_long = index.samples > rules.longest_clip
    retry_policy = batching.retry_policy or RetryPolicy()

    def rows_at(places: np.ndarray) -> Iterator[Row]:
        for place in places.tolist():
            utterance = index[place]
            tokens = []
            if text_encoder and trainable[place]:
                tokens = text_encoder.encode(utterance.text, utterance.language)
            if language:
                utterance = utterance._replace(language=language)
            yield Row(utterance, int(index.samples[place]), tokens, float(trainable[place]), place=place)

    def request(places: np.ndarray) -> StepRequest:
        clips = [ClipRequest(row) for row in rows_at(places[~is_long[places]])]
        return StepRequest([MicroBatchSpec(clips)])

    def read(row: Row, start: int, count: int) -> np.ndarray:
        return retry_policy.until_available(partial(read_part, row, start, count))

    workers = min(batching.workers, max(len(own) - 1, 0))  # starting one takes longer than reading a single batch
    requests = map(request, own)
    with loading(
        requests, workers, pin=batching.pin, retry_policy=retry_policy, featuriser=rules.featuriser()
    ) as steps:
        for places, loaded in zip(own, steps, strict=True):
            batch = loaded.batches[0] if loaded.ids else None
            long_clips = [LongClip(row, partial(read, row)) for row in rows_at(places[is_long[places]])]
            yield EvaluationBatch(batch, long_clips, loaded.skipped)


def _own_batches(index: Index, usable: np.ndarray, rules: ClipRules, batching: Batching) -> list[np.ndarray]:
    """The rows of the index in each of this rank's batches. Empty batches even out the ranks."""
    samples = index.samples[usable]
    pool = _POOL_OF_CACHED_ROWS if index.uses_block_cache else len(index)
    batches = []
    for start in range(0, len(usable), pool):
        for places in batching.of(samples[start : start + pool], rules):
            batches.append(usable[start + places])
    topology = batching.topology
    batches += [usable[:0]] * (-len(batches) % topology.processes)
    return batches[topology.rank :: topology.processes]


def clip_batches(
    rows: Sequence[Row], readers: Sequence[ReadSamples], rules: ClipRules, batching: Batching
) -> Iterator[EvaluationBatch]:
    """Batches of clips that are in no corpus, such as samples in memory. Each row has a function that reads it."""
    for places in batching.of(np.array([row.samples for row in rows]), rules):
        waveforms = []
        short_rows = []
        long_clips = []
        for place in places:
            row = rows[place]
            if row.samples > rules.longest_clip:
                long_clips.append(LongClip(row, readers[place]))
            else:
                waveforms.append(torch.from_numpy(audible(readers[place](0, row.samples))))
                short_rows.append(row)
        batch = Batch.of(waveforms, short_rows) if short_rows else None
        yield EvaluationBatch(batch, long_clips, [])
