"""Decodes long recordings a window at a time. Each window starts where the timestamps of the one before ended."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import audible, quietest
from asr_train.audio.reading import AudioError
from asr_train.audio.speech import has_speech, speech_seconds
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.core.windows import TimedTokens, WindowReader, WindowTranscript
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.data.loading.evaluation import Advance, LongClip
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.heads.base import Head
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis, Segment, Word
from asr_train.text.scripts import join

Search = Callable[[Encoded, Batch], list[list[Hypothesis]]]

_MOST_HALVINGS = 2  # of a window that loops; a part that is still long is halved all the same
_LEAST_PROGRESS = SAMPLE_RATE
_SHORTEST_READ = SAMPLE_RATE
_MISSED_SPEECH = 0.5  # seconds after the last segment; less may be the end of its last word


class Stretch(NamedTuple):
    """The transcript of one window of a recording. The times of its segments and words count from `start`."""

    start: float  # seconds into the recording
    text: str
    score: float
    confidence: float
    segments: list[Segment]
    words: list[Word] | None  # None unless they were asked for


@dataclass
class _WindowResult:
    hypothesis: Hypothesis
    tokens: list[int]  # the text that is kept, without timestamps
    segments: list[Segment]
    samples: int  # that those account for
    words: list[Word] | None = None


class _Cursor:
    """How far one recording has been read, and what was found in it."""

    def __init__(self, clip: LongClip, longest: int, detects_speech: bool) -> None:
        self.row = clip.row
        self.read = clip.read
        self.longest = longest
        self.detects_speech = detects_speech
        self.done = 0  # samples
        self.ahead = np.zeros(0, np.float32)  # read, from `done` on; a file that cannot seek is slow to go back in
        self.stretches: list[Stretch] = []
        self.error: AudioError | None = None
        self.stops: list[int] = []  # after a loop: the samples at which the next windows must end
        self.halvings = 0

    def next_window(self) -> np.ndarray | None:
        """The next window worth decoding. None at the end, or once the audio could not be read."""
        while self.error is None and self.row.samples - self.done >= SHORTEST_SAMPLES:
            self.stops = [stop for stop in self.stops if stop - self.done >= SHORTEST_SAMPLES]
            if not self.stops:
                self.halvings = 0
            end = min(self.done + self.longest, self.row.samples, *self.stops)
            try:
                samples = self._read_until(end)
            except AudioError as error:
                self.error = error
                return None
            if samples.any() and (not self.detects_speech or has_speech(samples)):
                return audible(samples)
            self._move_by(end - self.done)
        return None

    def row_for(self, samples: np.ndarray) -> Row:
        return replace(self.row, samples=len(samples), window=WindowTranscript(timed=True))

    def take(self, result: _WindowResult, samples: np.ndarray) -> None:
        """Moves past a window. One that loops is cut at a pause and tried again: both halves seldom loop."""
        may_cut = self.halvings <= _MOST_HALVINGS or len(samples) > self.longest // 8
        if result.hypothesis.has_failed and may_cut and len(samples) > _LEAST_PROGRESS:
            middle = quietest(samples, len(samples) // 3, 2 * len(samples) // 3)
            self.stops += [self.done + len(samples), self.done + middle]
            self.halvings += 1
            return
        text = join(segment.text for segment in result.segments)
        if text:
            start = self.done / SAMPLE_RATE
            confidence = math.exp(_mean_log_probability(result.hypothesis))
            stretch = Stretch(start, text, result.hypothesis.score, confidence, result.segments, result.words)
            self.stretches.append(stretch)
        self._move_by(result.samples)

    def _read_until(self, end: int) -> np.ndarray:
        reached = self.done + len(self.ahead)
        if reached < end:
            # A recording may be a little shorter than is stated, and no read may start after its real end.
            start = max(min(reached, end - _SHORTEST_READ), self.done)
            self.ahead = np.concatenate([self.ahead[: start - self.done], self.read(start, end - start)])
        return self.ahead[: end - self.done]

    def _move_by(self, samples: int) -> None:
        self.done += samples
        self.ahead = self.ahead[samples:].copy()  # a view would keep every window of the recording in memory


def window_decoder(model: Recogniser, head: Head, search: Search, timing_head: Head | None) -> "WindowDecoder | None":
    """The decoder for a `search` with this head, or None if the head does not read windows."""
    if isinstance(head, WindowReader) and head.reads_windows:
        return WindowDecoder(model, head, search, timing_head)
    return None


@dataclass(frozen=True)
class WindowDecoder:
    model: Recogniser
    reader: WindowReader
    search: Search
    timing_head: Head | None  # if the times of words are wanted

    def transcribe(
        self, clips: Sequence[LongClip], most_rows: int, detects_speech: bool, forward: Forward, advance: Advance
    ) -> list[list[Stretch] | AudioError]:
        """Each clip's stretches of speech. A batch holds the next window of up to `most_rows` clips."""
        cursors = [_Cursor(clip, self.model.longest_clip, detects_speech) for clip in clips]
        reported = 0
        while True:
            windows = {}
            for cursor in cursors:
                samples = cursor.next_window()
                if samples is not None:
                    windows[cursor] = samples
                if len(windows) == most_rows:
                    break
            done = sum(cursor.done for cursor in cursors)
            advance(done - reported)
            reported = done
            if not windows:
                return [cursor.error or cursor.stretches for cursor in cursors]
            audio = list(windows.values())
            rows = [cursor.row_for(samples) for cursor, samples in windows.items()]
            batch = Batch.of([torch.from_numpy(samples) for samples in audio], rows)
            results = forward(partial(self._decode, audio, detects_speech), batch)
            for cursor, result, samples in zip(windows, results, audio, strict=True):
                cursor.take(result, samples)

    def _decode(
        self, audio: list[np.ndarray], detects_speech: bool, model: Recogniser, batch: Batch
    ) -> list[_WindowResult]:
        encoded = model.encode_batch(batch, for_search=True)
        best = [hypotheses[0] for hypotheses in self.search(encoded, batch)]
        results = list(map(partial(self._result, detects_speech), best, audio))
        if self.timing_head:
            rows = tuple(replace(row, samples=result.samples) for row, result in zip(batch.rows, results, strict=True))
            texts = [Hypothesis(result.tokens, 0.0) for result in results]
            times = self.timing_head.word_times(encoded, replace(batch, rows=rows), texts, self.model.tokenizer)
            for result, words in zip(results, times, strict=True):
                result.words = words
        return results

    def _result(self, detects_speech: bool, hypothesis: Hypothesis, samples: np.ndarray) -> _WindowResult:
        timed = self.reader.segments(hypothesis.tokens)
        if hypothesis.has_failed:  # what it wrote before its loop is the last resort
            kept = [each for each in timed if each.start * SAMPLE_RATE < len(samples)]
            reached = len(samples)
        else:
            kept, reached = _finished(timed, samples, detects_speech)
        seconds = len(samples) / SAMPLE_RATE
        segments = []
        for start, end, tokens in kept:
            text = self.model.tokenizer.decode(tokens)
            if text:
                segments.append(Segment(start, min(end or seconds, seconds), text))
        all_tokens = [token for segment in kept for token in segment.tokens]
        return _WindowResult(hypothesis, all_tokens, segments, reached)


def _mean_log_probability(hypothesis: Hypothesis) -> float:
    return hypothesis.log_probability / (len(hypothesis.tokens) + 1)  # the end token counts too


def _finished(segments: list[TimedTokens], samples: np.ndarray, detects_speech: bool) -> tuple[list[TimedTokens], int]:
    """The segments to keep, and the sample from which the next window goes on."""
    segments = [each for each in segments if each.start * SAMPLE_RATE < len(samples) or each.end is None]
    whole = [each for each in segments if each.end is not None]
    if not whole:
        return segments, len(samples)
    reached = round((whole[-1].end or 0) * SAMPLE_RATE)
    if reached >= len(samples):
        return whole, len(samples)
    # A model that ends without starting another segment says that the rest is silence, and is often wrong.
    if len(whole) == len(segments) and not _may_hold_words(samples[reached:], detects_speech):
        return whole, len(samples)
    return whole, min(max(reached, _LEAST_PROGRESS), len(samples))


def _may_hold_words(rest: np.ndarray, detects_speech: bool) -> bool:
    if detects_speech:
        return speech_seconds(rest) > _MISSED_SPEECH
    return len(rest) / SAMPLE_RATE > _MISSED_SPEECH
