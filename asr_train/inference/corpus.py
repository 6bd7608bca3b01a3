"""The one path from a corpus to its transcripts, for validation, a teacher's labels, the commands and Python."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import cut_at_pauses, part_of
from asr_train.audio.reading import AudioError
from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE, Problem
from asr_train.data.corpus import Corpus
from asr_train.data.index.cache import reindexing_after_an_outage
from asr_train.data.loading.evaluation import Advance, Batching, EvaluationBatch, LongClip, corpus_batches
from asr_train.data.targets import TextEncoder
from asr_train.inference.stream import Stream
from asr_train.inference.transcriber import Observer, Transcriber
from asr_train.inference.transcript import Transcript, in_a_row
from asr_train.longform import Stretch
from asr_train.models.contract import Forward

_Part = tuple[float, Transcript]  # of a long clip, with its start in seconds


class Transcribed(NamedTuple):
    transcripts: dict[int, Transcript]  # by each row's `place`
    unreadable: list[Problem]


def _ignore(samples: int) -> None:
    pass


def transcribe_corpus(
    corpus: Corpus,
    transcriber: Transcriber,
    forward: Forward,
    batching: Batching,
    needed: np.ndarray | None = None,
    text_encoder: TextEncoder | None = None,
    observer: Observer | None = None,
    advance: Advance = _ignore,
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
    advance: Advance = _ignore,
) -> Transcribed:
    """Transcribes a batch, and then its long clips, together with any short clip that the search has failed on."""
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
    results = _long_clips(long_clips, transcriber, forward, advance)
    for clip, result in zip(long_clips, results, strict=True):
        if isinstance(result, AudioError):
            unreadable.append(result.as_problem(clip.row.utterance.id))
        else:
            transcripts[clip.row.place] = result
    return Transcribed(transcripts, unreadable)


def _long_clips(
    clips: list[LongClip], transcriber: Transcriber, forward: Forward, advance: Advance
) -> list[Transcript | AudioError]:
    """Transcribes clips part by part: in the model's own windows, as a stream, or cut at pauses."""
    with_words = transcriber.timing_head is not None
    results: list[Transcript | AudioError] = []
    if transcriber.long_form:
        for stretches in transcriber.long_form.transcribe(clips, forward, advance):
            if isinstance(stretches, AudioError):
                results.append(stretches)
            else:
                results.append(in_a_row([_as_part(each) for each in stretches], with_words, with_segments=True))
        return results
    parts_of = _as_a_stream if transcriber.streams else _between_pauses
    for clip in clips:
        try:
            results.append(in_a_row(parts_of(clip, transcriber, forward, advance), with_words, with_segments=False))
        except AudioError as error:
            results.append(error)
    return results


def _as_part(stretch: Stretch) -> _Part:
    transcript = Transcript([(stretch.text, stretch.score)], stretch.words, stretch.confidence, stretch.segments)
    return stretch.start, transcript


def _as_a_stream(clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance) -> list[_Part]:
    stream = Stream(transcriber, forward)
    longest = transcriber.model.longest_clip
    segments = []
    for start in range(0, clip.row.samples, longest):
        samples = clip.read(start, min(longest, clip.row.samples - start))
        segments += stream.accept(samples)
        advance(len(samples))
    segments += stream.finish()
    return [(0.0, segment) for segment in segments]  # a stream's times count from its own start


def _between_pauses(clip: LongClip, transcriber: Transcriber, forward: Forward, advance: Advance) -> list[_Part]:
    parts = []
    done = 0
    for samples in cut_at_pauses(clip.read, clip.row.samples, transcriber.model.longest_clip):
        batch = Batch.of([torch.from_numpy(samples)], [replace(clip.row, samples=len(samples))])
        (transcript,) = forward(transcriber.of_batch, batch)
        parts.append((done / SAMPLE_RATE, transcript))
        done += len(samples)
        advance(len(samples))
    return parts
