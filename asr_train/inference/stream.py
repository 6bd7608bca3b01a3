"""Transcribes audio as it arrives, a chunk at a time, in memory that does not grow."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.features import HOP, WINDOW
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Emission, Segment
from asr_train.search.word_times import Clock, emitted_words, word_ends

LONGEST_SEGMENT_MS = 30_000
_OVERLAP = WINDOW - HOP  # samples that a chunk's last frame shares with the next chunk


class Stream:
    """A segment ends at an endpoint. That fixes its text, but the model goes on with all that it remembers."""

    def __init__(self, transcriber: Transcriber, forward: Forward) -> None:
        assert transcriber.chunking
        self._encoder, self._chunk, self._head, new_beam = transcriber.chunking
        self._forward = forward
        self._beam = new_beam()
        self._tokenizer = transcriber.model.tokenizer
        self._endpoint_ms, self._hop = transcriber.config.endpoint_ms, self._chunk * self._encoder.frame_samples
        self._state: list[Tensor] = []
        self._unread = np.zeros(0, np.float32)
        self._samples = 0
        self._segment_start = 0  # a frame
        self._carried: list[Emission] = []  # a word that was not finished when the segment before had to end

    def accept(self, samples: np.ndarray) -> list[Transcript]:
        """Takes any number of samples at 16 kHz. Returns the segments that have ended."""
        self._samples += len(samples)
        return self._read(samples)

    @property
    def partial(self) -> Transcript:
        """The segment that has not ended. A beam search may still change its words."""
        best = self._beam.hypotheses()[0]
        return self._transcript([*self._carried, *best.emissions], best.score)

    def finish(self) -> list[Transcript]:
        """Returns the last segments."""
        total = self._encoder.chunks_for(self._samples, self._chunk) * self._hop + _OVERLAP
        ended = self._read(np.zeros(total - self._samples, np.float32)) if self._samples else []
        return [each for each in (*ended, self.partial) if each.text]

    def _read(self, samples: np.ndarray) -> list[Transcript]:
        self._unread = np.concatenate([self._unread, samples])
        ended = []
        while len(self._unread) + (lead := 0 if self._state else self._lead) >= self._hop + _OVERLAP:
            window = np.concatenate([self._unread[:lead][::-1], self._unread[: self._hop + _OVERLAP - lead]])
            self._unread = self._unread[self._hop - lead :]
            self._forward(self._step, Batch.of([torch.from_numpy(window)], [Row(FILLER.utterance, len(window))]))
            ended += self._at_an_endpoint()
        return ended

    @property
    def _lead(self) -> int:
        return self._encoder.front_end.filterbanks.lead

    def _step(self, model: Recogniser, batch: Batch) -> None:
        features = self._encoder.front_end.filterbanks.within(batch.waveforms)
        states, self._state = self._encoder.step(features, self._state or self._encoder.first_state(features))
        self._head.advance([self._beam], Encoded(states, torch.tensor([self._chunk])))

    def _at_an_endpoint(self) -> list[Transcript]:
        best = self._beam.hypotheses()[0]
        now = self._beam.frames
        frame_ms = self._encoder.frame_ms
        emissions = [*self._carried, *best.emissions]
        if emissions and (now - 1 - emissions[-1].frame) * frame_ms >= self._endpoint_ms:
            kept = len(emissions)
        elif (now - self._segment_start) * frame_ms >= LONGEST_SEGMENT_MS:
            ends = word_ends([each.token for each in emissions], self._tokenizer)
            kept = ends[-2] if len(ends) > 1 else len(emissions) * bool(self._carried)
        else:
            return []
        self._beam.settle()
        self._carried = emissions[kept:]
        self._segment_start = now
        segment = self._transcript(emissions[:kept], best.score)
        if segment.text:
            return [segment]
        return []

    def _transcript(self, emissions: Sequence[Emission], score: float) -> Transcript:
        text = self._tokenizer.decode([each.token for each in emissions])
        clock = Clock(self._encoder.frame_ms / 1000, self._samples / SAMPLE_RATE)
        words = emitted_words(emissions, self._tokenizer, clock)
        if not words:
            return Transcript([(text, score)], [], 1.0, [])
        confidence = math.exp(fmean(each.log_probability for each in emissions))
        return Transcript([(text, score)], words, confidence, [Segment(words[0].start, words[-1].end, text)])
