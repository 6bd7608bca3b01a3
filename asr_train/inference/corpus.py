"""The one path from a corpus to its transcripts, for validation, a teacher's labels, the commands and Python."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.reading import AudioError
from asr_train.audio.segmentation import cut_at_pauses, part_of
from asr_train.core.batch import Batch
from asr_train.core.problems import Problem
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.index.cache import reindexing_after_an_outage
from asr_train.data.loading.evaluation import Batching, EvaluationBatch, LongClip, corpus_batches
from asr_train.data.targets import TextEncoder
from asr_train.inference.long_form import Advance, read_windows
from asr_train.inference.stream import Stream
from asr_train.inference.transcriber import Observer, Transcriber
from asr_train.inference.transcript import Transcript, in_a_row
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
    advance: Advance = int,
) -> Generator[Transcribed, None, None]:
    """Yields this rank's part, a batch at a time. All ranks yield equally often, so they may meet between batches.

    `needed` is a mask over the index: batches without such a row are passed over. `text_encoder` gives the rows
    their tokens, for an `observer` that computes a loss.
    """
    model = transcriber.model
    meta = corpus.index.meta
    model.check_labels(meta["languages"], meta["tasks"], training=False)
    with reindexing_after_an_outage([corpus.index]):
        for loaded in corpus_batches(corpus, model, batching, text_encoder, needed):
            yield transcribe_batch(loaded, transcriber, forward, observer, advance)


def transcribe_batch(
    loaded: EvaluationBatch,
    transcriber: Transcriber,
    forward: Forward,
    observer: Observer | None = None,
    advance: Advance = int,
) -> Transcribed:
    transcripts = {}
    unreadable = list(loaded.unreadable)
    long_clips = list(loaded.long_clips)
    batch = loaded.batch
    if batch:
        found = forward(partial(transcriber.of_batch, observer=observer), batch)
        for row, waveform, transcript in zip(batch.rows, batch.waveforms, found, strict=True):
            if transcript.has_failed:
                long_clips.append(LongClip(row, partial(part_of, waveform.numpy())))
            else:
                transcripts[row.place] = transcript
                advance(row.samples)
    if transcriber.window_reader:
        results = read_windows(long_clips, transcriber, forward, advance)
    else:
        of_clip = _as_a_stream if transcriber.chunking else _between_pauses
        results = [of_clip(clip, transcriber, forward, advance) for clip in long_clips]
    for clip, result in zip(long_clips, results, strict=True):
        if isinstance(result, AudioError):
            unreadable.append(result.as_problem(clip.row.utterance.id))
        else:
            transcripts[clip.row.place] = result
    return Transcribed(transcripts, unreadable)


def _as_a_stream(
    clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance
) -> Transcript | AudioError:
    stream = Stream(transcriber, forward)
    parts = []
    longest = transcriber.model.longest_clip
    try:
        for start in range(0, clip.row.samples, longest):
            parts += stream.accept(samples := clip.read(start, min(longest, clip.row.samples - start)))
            advance(len(samples))
    except AudioError as error:
        return error
    parts += stream.finish()
    return in_a_row([(0.0, part) for part in parts], transcriber.timing_head is not None, with_segments=False)


def _between_pauses(
    clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance
) -> Transcript | AudioError:
    parts = []
    done = 0
    try:
        for samples in cut_at_pauses(clip.read, clip.row.samples, transcriber.model.longest_clip):
            batch = Batch.of([torch.from_numpy(samples)], [replace(clip.row, samples=len(samples))])
            parts.append((done / SAMPLE_RATE, forward(transcriber.of_batch, batch)[0]))
            done += len(samples)
            advance(len(samples))
    except AudioError as error:
        return error
    return in_a_row(parts, transcriber.timing_head is not None, with_segments=False)
