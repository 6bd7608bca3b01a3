"""The one path from a corpus to its transcripts, for validation, a teacher's labels, the commands and Python."""

from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import numpy as np

from asr_train.audio.reading import AudioError
from asr_train.core.problems import Problem
from asr_train.data.cache import reindexing_after_an_outage
from asr_train.data.corpus import Corpus
from asr_train.data.evaluation import Batching, EvaluationBatch, corpus_batches
from asr_train.data.targets import TextEncoder
from asr_train.decoding.transcriber import Observer, Transcriber, Transcript
from asr_train.models.contract import Forward


class Transcribed(NamedTuple):
    transcripts: dict[int, Transcript]  # by each row's `place`
    unreadable: list[Problem]


def transcribe_corpus(
    corpus: Corpus,
    transcriber: Transcriber,
    forward: Forward,
    batching: Batching,
    needed: np.ndarray | None = None,
    text_encoder: TextEncoder | None = None,
    observer: Observer | None = None,
) -> Generator[Transcribed, None, None]:
    """Yields this rank's part, a batch at a time. All ranks yield equally often, so they may meet between batches.

    `needed` is a mask over the index: batches without such a row are passed over. `text_encoder` gives the rows
    their tokens, for an `observer` that computes a loss.
    """
    model, meta = transcriber.model, corpus.index.meta
    model.check_labels(meta["languages"], meta["tasks"], training=False)
    with reindexing_after_an_outage([corpus.index]):
        for loaded in corpus_batches(corpus, model, batching, text_encoder, needed):
            yield transcribe_batch(loaded, transcriber, forward, observer)


def transcribe_batch(
    loaded: EvaluationBatch, transcriber: Transcriber, forward: Forward, observer: Observer | None = None
) -> Transcribed:
    transcripts, unreadable = {}, list(loaded.unreadable)
    if loaded.batch:
        found = forward(partial(transcriber.of_batch, observer=observer), loaded.batch)
        transcripts = {row.place: transcript for row, transcript in zip(loaded.batch.rows, found, strict=True)}
    for row, segments in loaded.long_clips:
        try:
            transcripts[row.place] = transcriber.of_segments(segments, forward)
        except AudioError as error:
            unreadable.append(error.as_problem(row.utterance.id))
    return Transcribed(transcripts, unreadable)
