"""Decodes long recordings a window at a time. Each window starts where the timestamps of the one before ended."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import FRAME_SECONDS, decibels, is_silent
from asr_train.audio.reading import AudioError
from asr_train.audio.segmentation import quietest
from asr_train.core.batch import Batch, TimedTokens, Window
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.data.loading.evaluation import LongClip
from asr_train.inference.silence import invented_in_silence
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript, in_a_row
from asr_train.models.contract import Forward, Recogniser
from asr_train.search.guards import before_the_loop
from asr_train.search.hypothesis import Hypothesis, Segment
from asr_train.text.scripts import join

Advance = Callable[[int], object]  # is told of each number of samples that are done

_MOST_HALVINGS = 2  # of a window that loops
_LEAST_PROGRESS = SAMPLE_RATE
_AS_LOUD_AS_SPEECH, _MISSED_SPEECH = 15, 0.5  # so many dB below the speech, for so many seconds


class _Heard(NamedTuple):
    """In one window."""

    transcript: Transcript
    samples: int  # that it accounts for
    language: str | None


class _Reading:
    """How far one recording has been read."""

    def __init__(self, clip: LongClip, longest: int) -> None:
        self.row = clip.row
        self.read = clip.read
        self.longest = longest
        self.done = 0
        self.parts: list[tuple[float, Transcript]] = []
        self.stops: list[int] = []  # after a loop: the samples at which the next windows must end, nearest last
        self.halvings = 0

    def next_window(self) -> np.ndarray | None:
        """None at the end. Silence is passed over."""
        while self.row.samples - self.done >= SHORTEST_SAMPLES:
            self.stops = [stop for stop in self.stops if stop - self.done >= SHORTEST_SAMPLES]
            self.halvings *= bool(self.stops)
            end = min(self.done + self.longest, self.row.samples, *self.stops)
            samples = self.read(self.done, end - self.done)
            if not is_silent(samples):
                return samples
            self.done = end
        return None

    def take(self, heard: _Heard, samples: np.ndarray) -> None:
        """A window that loops is cut at a pause and tried again, since a model seldom loops on both halves."""
        if heard.transcript.has_failed and self.halvings <= _MOST_HALVINGS and len(samples) > _LEAST_PROGRESS:
            middle = quietest(samples, len(samples) // 3, 2 * len(samples) // 3)
            self.stops += [self.done + len(samples), self.done + middle]
            self.halvings += 1
            return
        if heard.transcript.text:
            self.parts.append((self.done / SAMPLE_RATE, heard.transcript))
            if not self.row.utterance.language:  # the first speech decides
                self.row = replace(self.row, utterance=self.row.utterance._replace(language=heard.language))
        self.done += heard.samples


def read_windows(
    clips: Sequence[LongClip], transcriber: Transcriber, forward: Forward, advance: Advance
) -> list[Transcript | AudioError]:
    """Each batch holds the next window of every clip that has not ended."""
    readings = [_Reading(clip, transcriber.model.longest_clip) for clip in clips]
    errors: dict[_Reading, AudioError] = {}
    reported = 0
    while True:
        windows = {}
        for reading in (each for each in readings if each not in errors):
            try:
                samples = reading.next_window()
                if samples is not None:
                    windows[reading] = samples
            except AudioError as error:
                errors[reading] = error
        advance((done := sum(each.done for each in readings)) - reported)
        reported = done
        if not windows:
            with_words = transcriber.timing_head is not None
            return [errors.get(each) or in_a_row(each.parts, with_words, with_segments=True) for each in readings]
        rows = [replace(each.row, samples=len(own), window=Window(timed=True)) for each, own in windows.items()]
        batch = Batch.of([torch.from_numpy(each) for each in windows.values()], rows)
        found = forward(partial(_hear, transcriber, list(windows.values())), batch)
        for (reading, samples), heard in zip(windows.items(), found, strict=True):
            reading.take(heard, samples)


def _hear(transcriber: Transcriber, audio: list[np.ndarray], model: Recogniser, batch: Batch) -> list[_Heard]:
    reader = transcriber.window_reader
    tokenizer = transcriber.model.tokenizer
    assert reader is not None
    encoded = model.encode_for_search(batch)
    best = [row[0] for row in transcriber.search(encoded, batch)]
    invented = invented_in_silence(reader, encoded, batch, best)
    found = []
    texts = []
    for hypothesis, samples, is_invented in zip(best, audio, invented, strict=True):
        has_failed = reader.has_failed(hypothesis.tokens) and not is_invented
        written = [] if is_invented else reader.segments(hypothesis.tokens)
        kept, reached = _until_the_loop(written, samples) if has_failed else _finished(written, samples)
        seconds = len(samples) / SAMPLE_RATE
        segments = [Segment(start, min(end or seconds, seconds), tokenizer.decode(own)) for start, end, own in kept]
        segments = [each for each in segments if each.text]
        confidence = math.exp(hypothesis.log_probability / (len(hypothesis.tokens) + 1))
        nbest = [(join(each.text for each in segments), hypothesis.score)]
        found.append(_Heard(Transcript(nbest, None, confidence, segments, has_failed), reached, None))
        texts.append(Hypothesis([token for each in kept for token in each.tokens], 0.0))
    if not (transcriber.model.default_language or all(row.utterance.language for row in batch.rows)):
        impressions = reader.impressions(encoded, batch)
        found = [each._replace(language=own.language) for each, own in zip(found, impressions, strict=True)]
    if transcriber.timing_head:
        rows = tuple(replace(row, samples=each.samples) for row, each in zip(batch.rows, found, strict=True))
        times = transcriber.timing_head.word_times(encoded, replace(batch, rows=rows), texts, tokenizer)
        found = [
            each._replace(transcript=each.transcript._replace(words=words))
            for each, words in zip(found, times, strict=True)
        ]
    return found


def _finished(segments: list[TimedTokens], samples: np.ndarray) -> tuple[list[TimedTokens], int]:
    """The segments to keep, and the sample from which the next window goes on."""
    segments = [each for each in segments if each.start * SAMPLE_RATE < len(samples) or each.end is None]
    whole = [each for each in segments if each.end is not None]
    if not whole:
        return segments, len(samples)
    reached = round((whole[-1].end or 0) * SAMPLE_RATE)
    if reached >= len(samples) or (len(whole) == len(segments) and not _has_speech_after(samples, reached)):
        return whole, len(samples)
    return whole, min(max(reached, _LEAST_PROGRESS), len(samples))


def _has_speech_after(samples: np.ndarray, reached: int) -> bool:
    """A model that ends without starting another segment says that the rest is silence, and is often wrong."""
    speech = np.percentile(decibels(samples[:reached]), 90)
    return bool((decibels(samples[reached:]) > speech - _AS_LOUD_AS_SPEECH).sum() * FRAME_SECONDS > _MISSED_SPEECH)


def _until_the_loop(segments: list[TimedTokens], samples: np.ndarray) -> tuple[list[TimedTokens], int]:
    """The last resort: the phrase that loops is kept once."""
    kept = []
    left = before_the_loop([token for each in segments for token in each.tokens])
    for each in segments:
        if left > 0 and each.start * SAMPLE_RATE < len(samples):
            kept.append(each._replace(tokens=each.tokens[:left]))
        left -= len(each.tokens)
    return kept, len(samples)
