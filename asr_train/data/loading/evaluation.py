"""Loads audio to be transcribed: every clip once, in batches of similar length, and long ones on demand."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import ReadSamples
from asr_train.core.batch import Batch, Row
from asr_train.core.problems import Problem
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.loading.loader import loading, read_part
from asr_train.data.retries import RetryPolicy
from asr_train.data.sampling.partition import batches_by_cost
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepRequest, Topology
from asr_train.data.targets import ClipRules, TextEncoder

Advance = Callable[[int], object]  # is told of each number of samples that are done

DEFAULT_BATCH_SECONDS = 120.0
_POOL_OF_CACHED_ROWS = 8192  # are sorted by length at a time, so that what is fetched for them fits in the cache


class Batching(NamedTuple):
    seconds: float = DEFAULT_BATCH_SECONDS  # of audio in a batch, with its padding
    topology: Topology = Topology()
    workers: int = 0
    pin: bool = False
    retry_policy: RetryPolicy | None = None


class LongClip(NamedTuple):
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
) -> Iterator[EvaluationBatch]:
    """Every utterance with audio goes to exactly one rank, and all ranks get the same number of batches.

    With `text_encoder`, the rows that the model could be trained on get their tokens, and the others a weight of 0.
    With `needed`, a mask over the index, a batch that holds no needed row comes empty and the others are unchanged.
    """
    index = corpus.index
    topology = batching.topology
    usable = np.flatnonzero(corpus.chosen & (index.samples > 0))
    lengths = index.samples[usable].astype(np.int64)
    trainable = np.zeros(len(index), bool)
    if text_encoder:
        targets = text_encoder.targets(index)[usable]
        trainable[usable] = rules.fits(lengths, targets["tokens"], targets["repeats"])
    costs = rules.cost(lengths)
    pool = _POOL_OF_CACHED_ROWS if index.uses_block_cache else len(index)
    batches = [
        usable[start + each]
        for start in range(0, len(usable), pool)
        for each in batches_by_cost(costs[start : start + pool], batching.seconds * SAMPLE_RATE)
    ]
    batches += [usable[:0]] * (-len(batches) % topology.processes)
    own = batches[topology.rank :: topology.processes]
    own = [places if needed is None or needed[places].any() else places[:0] for places in own]

    def rows_of(places: np.ndarray, long: bool) -> Iterator[Row]:
        for place in places[(index.samples[places] > rules.longest_clip) == long].tolist():
            utterance = index[place]
            tokens = (
                text_encoder.encode(utterance.text, utterance.language) if text_encoder and trainable[place] else []
            )
            yield Row(utterance, int(index.samples[place]), tokens, float(trainable[place]), place=place)

    requests = (
        StepRequest([MicroBatchSpec([ClipRequest(row) for row in rows_of(places, long=False)])]) for places in own
    )
    workers = min(batching.workers, max(len(own) - 1, 0))  # starting one takes longer than reading a single batch
    retry_policy = batching.retry_policy or RetryPolicy()

    def read(row: Row, start: int, count: int) -> np.ndarray:
        return retry_policy.until_available(partial(read_part, row, start, count))

    with loading(requests, workers, pin=batching.pin, retry_policy=retry_policy) as steps:
        for places, loaded in zip(own, steps, strict=True):
            long_clips = [LongClip(row, partial(read, row)) for row in rows_of(places, long=True)]
            yield EvaluationBatch(loaded.batches[0] if loaded.ids else None, long_clips, loaded.skipped)


def clip_batches(rows: Sequence[Row], readers: Sequence[ReadSamples], rules: ClipRules) -> Iterator[EvaluationBatch]:
    """For clips that are in no corpus, such as samples in memory. Each row has a function that reads it."""
    costs = rules.cost(np.array([row.samples for row in rows], np.int64))
    for places in batches_by_cost(costs, DEFAULT_BATCH_SECONDS * SAMPLE_RATE):
        whole = [place for place in places if rows[place].samples <= rules.longest_clip]
        waveforms = [torch.from_numpy(readers[place](0, rows[place].samples)) for place in whole]
        long_clips = [LongClip(rows[place], readers[place]) for place in places if place not in whole]
        yield EvaluationBatch(Batch.of(waveforms, [rows[place] for place in whole]) if whole else None, long_clips, [])
