"""Transcribes audio as it arrives, and cuts the text into segments at endpoints."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from asr_train.audio.listener import Listener
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.languages import with_language
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward
from asr_train.search.hypothesis import Emission, Segment
from asr_train.search.word_times import Clock, emitted_words, word_ends
from asr_train.text.scripts import join

LONGEST_SEGMENT_MS = 30_000
# A word is kept if there is speech this near to its tokens, in seconds. A model writes later than it hears.
_SPEECH_BEFORE = 1.0
_SPEECH_AFTER = 0.5


class Stream:
    """One live recording. An endpoint fixes a segment's text, but the model goes on with all that it remembers."""

    def __init__(self, transcriber: Transcriber, forward: Forward, language: str | None = None) -> None:
        """`language` is that of the recording's row, if it has one."""
        session = transcriber.open_session(language)
        assert session
        self._session = session
        self._language = transcriber.language or language
        self._is_greedy = transcriber.options.beam is None
        self._forward = forward
        self._tokenizer = transcriber.model.tokenizer
        self._speller = transcriber.speller
        self._endpoint_ms = transcriber.config.endpoint_ms
        self._listener = Listener() if transcriber.config.detects_speech else None
        self._samples = 0
        self._segment_start = 0  # a frame
        self._carried: list[Emission] = []  # words that were not settled when the segment before ended

    def accept(self, samples: np.ndarray) -> list[Transcript]:
        """Takes any number of samples at 16 kHz. Returns the segments that have ended."""
        self._samples += len(samples)
        if self._listener:
            samples = self._listener.accept(samples)
        self._session.feed(samples)
        return self._decode()

    @property
    def partial(self) -> Transcript:
        """The segment that has not ended. A beam search may still change its words."""
        best = self._session.best()
        return self._transcript(self._spoken([*self._carried, *best.emissions]), best.score)

    @property
    def settled(self) -> str:
        """The text since the last segment that will not change. The last word may yet grow, or be respelt."""
        if not self._is_greedy or self._speller.terms:
            return ""
        return join(word.word for word in (self.partial.words or [])[:-1])

    def finish(self) -> list[Transcript]:
        """Decodes the rest of the audio, and returns the last segments."""
        if self._listener:
            self._listener.finish()
        self._session.finish()
        segments = self._decode()
        last = self.partial
        if last.text:
            segments.append(last)
        return segments

    def _decode(self) -> list[Transcript]:
        """Decodes all chunks that are ready, and returns the segments that end in them."""
        segments = []
        for chunk in iter(self._session.next_chunk, None):
            row = with_language(chunk.rows[0], self._language)
            self._forward(lambda _model, batch: self._session.decode(batch), replace(chunk, rows=(row,)))
            segment = self._end_segment()
            if segment and segment.text:
                segments.append(segment)
        return segments

    def _end_segment(self) -> Transcript | None:
        """Ends the segment and returns it, if a pause has followed it or it has grown too long."""
        session = self._session
        best = session.best()
        emissions = [*self._carried, *best.emissions]
        spoken = self._spoken(emissions)
        if spoken and (session.frames - 1 - spoken[-1].frame) * session.frame_ms >= self._endpoint_ms:
            kept = emissions.index(spoken[-1]) + 1  # the detector may yet find speech in a word that has just begun
        elif (session.frames - self._segment_start) * session.frame_ms >= LONGEST_SEGMENT_MS:
            kept = self._before_the_last_word(emissions)
        else:
            return None
        session.commit()
        segment = self._transcript(self._spoken(emissions[:kept]), best.score)
        self._carried = emissions[kept:]
        self._segment_start = session.frames
        if self._listener:
            first = min((emission.frame for emission in self._carried), default=session.frames)
            self._listener.forget_before(self._seconds(first) - _SPEECH_BEFORE)
        return segment

    def _spoken(self, emissions: list[Emission]) -> list[Emission]:
        """The emissions without the words that were written where nobody spoke."""
        if not (self._listener and emissions):
            return emissions
        # The listener may be ahead of the model, by as much as the caller gave at once. That must change nothing.
        decoded = self._seconds(self._session.frames)
        ends = word_ends([emission.token for emission in emissions], self._tokenizer)
        spoken = []
        for first, last in pairwise([0, *ends]):
            start = self._seconds(emissions[first].frame) - _SPEECH_BEFORE
            end = self._seconds(emissions[last - 1].frame) + _SPEECH_AFTER
            if self._listener.heard_speech(start, min(end, decoded)):
                spoken += emissions[first:last]
        return spoken

    def _seconds(self, frames: int) -> float:
        return frames * self._session.frame_ms / 1000

    def _before_the_last_word(self, emissions: Sequence[Emission]) -> int:
        """How many tokens stay in a segment that is cut. Its last word may go on, so it is carried, but only once."""
        ends = word_ends([emission.token for emission in emissions], self._tokenizer)
        if len(ends) > 1:
            return ends[-2]
        if self._carried:
            return len(emissions)
        return 0

    def _transcript(self, emissions: Sequence[Emission], score: float) -> Transcript:
        text = self._tokenizer.decode([emission.token for emission in emissions])
        clock = Clock(self._session.frame_ms / 1000, self._samples / SAMPLE_RATE)
        words = emitted_words(emissions, self._tokenizer, clock)
        if not words:
            return Transcript([(text, score)], [], 1.0, [])
        confidence = math.exp(fmean(emission.log_probability for emission in emissions))
        return Transcript([(text, score)], words, confidence, [Segment(words[0].start, words[-1].end, text)]).spelt_by(
            self._speller
        )
