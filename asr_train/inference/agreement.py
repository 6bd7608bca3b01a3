"""Streams a model that can only read whole clips. Words are settled once two decodes in a row agree on them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import fmean

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.audio.levels import quietest, runs
from asr_train.audio.speech import FRAME, SpeechTracker
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcript import Transcript, shifted
from asr_train.search.hypothesis import Segment, Word
from asr_train.text.scripts import join, words_of

# In samples. The clip that is decoded grows until a pause ends it, or until it is cut.
_LONGEST = 18 * SAMPLE_RATE
_LEAST_BEFORE_A_CUT = 6 * SAMPLE_RATE
_LEAST_AFTER_A_CUT = 4 * SAMPLE_RATE  # so that the next decode has some context
_BEFORE_SPEECH = 24 * FRAME


class AgreeingStream:
    """One live recording. Its results do not depend on how the audio is cut into pieces."""

    def __init__(self, decode: Callable[[np.ndarray], Transcript], config: DecodingConfig) -> None:
        assert config.chunk_ms
        self._decode = decode
        self._chunk = max(config.chunk_ms * SAMPLE_RATE // 1000, SHORTEST_SAMPLES)
        self._endpoint = config.endpoint_ms * SAMPLE_RATE // 1000
        self._tracker = SpeechTracker() if config.detects_speech else None
        self._unread = np.zeros(0, np.float32)
        self._clip = np.zeros(0, np.float32)
        self._start = 0  # of the clip, in the recording; a multiple of `FRAME`
        self._is_speech = np.zeros(0, bool)  # for each frame of the clip
        self._settled: list[Word] = []  # in the clip
        self._moments: list[float] = []  # the second at which each was settled
        self._open: list[Word] = []  # what the last decode had after them
        self._has_times = True

    def accept(self, samples: np.ndarray) -> list[Transcript]:
        """Takes any number of samples at 16 kHz. Returns the segments that have ended."""
        self._unread = np.concatenate([self._unread, samples])
        segments = []
        while len(self._unread) >= self._chunk:
            self._read(self._chunk)
            segments += self._advance()
        return segments

    @property
    def settled(self) -> str:
        """The text since the last segment that will not change."""
        return join(word.word for word in self._settled)

    @property
    def partial(self) -> Transcript:
        """All text since the last segment."""
        return self._transcript([*self._settled, *self._open])

    def finish(self) -> list[Transcript]:
        """Decodes the rest of the audio, and returns the last segment."""
        self._read(len(self._unread))
        return self._end_segment(len(self._clip))

    @property
    def _now(self) -> float:
        return (self._start + len(self._clip)) / SAMPLE_RATE

    def _read(self, count: int) -> None:
        samples = self._unread[:count]
        self._unread = self._unread[count:]
        self._clip = np.concatenate([self._clip, samples])
        if self._tracker:
            self._is_speech = np.concatenate([self._is_speech, self._tracker.accept(samples)])
        else:
            self._is_speech = np.ones(len(self._clip) // FRAME, bool)

    def _advance(self) -> list[Transcript]:
        spoken = np.flatnonzero(self._is_speech)
        if not (len(spoken) or self._settled):
            self._drop(len(self._clip) - _BEFORE_SPEECH)
            return []
        if not len(spoken) or (len(self._is_speech) - 1 - spoken[-1]) * FRAME >= self._endpoint:
            return self._end_segment(len(self._clip))
        heard = self._words(self._clip)
        new = heard[_matching_start(heard, self._settled) :]
        agreed = _agreed(new, self._open)
        self._settle(new[:agreed])
        self._open = new[agreed:]
        if len(self._clip) >= _LONGEST:
            return self._end_segment(self._best_cut())
        return []

    def _best_cut(self) -> int:
        """The middle of the longest pause, or else the quietest moment."""
        last = len(self._clip) - _LEAST_AFTER_A_CUT
        pauses = runs(~self._is_speech) * FRAME
        middles = pauses.sum(1) // 2
        lengths = (pauses[:, 1] - pauses[:, 0]) * (middles > _LEAST_BEFORE_A_CUT) * (middles < last)
        if lengths.any():
            return quietest(self._clip, *pauses[lengths.argmax()].clip(_LEAST_BEFORE_A_CUT, last).tolist())
        return quietest(self._clip, _LEAST_BEFORE_A_CUT, last)

    def _end_segment(self, cut: int) -> list[Transcript]:
        """Settles what the clip's first samples hold, and drops them."""
        heard = self._words(self._clip[:cut])
        count = _matching_start(self._settled, heard)
        if cut == len(self._clip) or count == len(self._settled):
            self._settle(heard[_matching_start(heard, self._settled) :])
            self._open = []
            count = len(self._settled)
        words = self._settled[:count]
        moments = self._moments[:count]
        del self._settled[:count], self._moments[:count]
        self._drop(cut)
        if not words:
            return []
        transcript = self._transcript(words)
        if not self._has_times:
            return [transcript]
        return [transcript._replace(delays=[moment - word.end for moment, word in zip(moments, words, strict=True)])]

    def _transcript(self, words: list[Word]) -> Transcript:
        if not words:
            return Transcript([("", 0.0)])
        text = join(word.word for word in words)
        confidence = fmean(word.confidence for word in words)
        segment = Segment(words[0].start, words[-1].end, text)
        return Transcript([(text, 0.0)], words if self._has_times else None, confidence, [segment])

    def _settle(self, words: Sequence[Word]) -> None:
        self._settled += words
        self._moments += [self._now] * len(words)

    def _drop(self, samples: int) -> None:
        frames = max(samples, 0) // FRAME
        self._start += frames * FRAME
        self._clip = self._clip[frames * FRAME :]
        self._is_speech = self._is_speech[frames:]

    def _words(self, samples: np.ndarray) -> list[Word]:
        """The words of the clip's first samples, with times in the recording. An untimed one spans them all."""
        if len(samples) < SHORTEST_SAMPLES:
            return []
        transcript = self._decode(samples)
        words = transcript.words
        self._has_times = words is not None
        if words is None:
            seconds = len(samples) / SAMPLE_RATE
            words = [Word(unit, 0.0, seconds, transcript.confidence) for unit in words_of(transcript.text)]
        return shifted(words, self._start / SAMPLE_RATE)


def _letters(word: Word) -> str:
    return "".join(filter(str.isalnum, word.word)).casefold()


def _agreed(new: Sequence[Word], before: Sequence[Word]) -> int:
    """How many words both begin with, whatever their case and punctuation."""
    count = 0
    for one, other in zip(new, before, strict=False):
        if _letters(one) != _letters(other):
            break
        count += 1
    return count


def _matching_start(words: Sequence[Word], others: Sequence[Word]) -> int:
    """How many of the first words are most like all the others. A later decode may have spelt those otherwise."""
    if not others:
        return 0
    wanted = "".join(map(_letters, others))
    distances = [Levenshtein.distance(start, wanted) for start in accumulate(map(_letters, words), initial="")]
    return min(range(len(distances)), key=lambda count: (distances[count], abs(count - len(others))))
