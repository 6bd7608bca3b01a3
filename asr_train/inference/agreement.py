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
        self._new: list[Word] = []  # the last of those, which no segment has had yet
        self._delays: list[float] = []  # of each new one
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
        return join(word.word for word in self._new)

    @property
    def partial(self) -> Transcript:
        """All text since the last segment."""
        return self._transcript([*self._new, *self._open])

    def finish(self) -> list[Transcript]:
        """Decodes the rest of the audio, and returns the last segment."""
        self._read(len(self._unread))
        return self._end_at_a_pause(len(self._clip))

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
        if not (self._is_speech.any() or self._settled):
            self._drop(len(self._clip) - _BEFORE_SPEECH)
            return []
        endpoint = self._find_endpoint()
        if endpoint:
            return self._end_at_a_pause(endpoint)
        heard = self._words(self._clip)
        later = heard[_matching_start(heard, self._settled) :]
        agreed = _agreed(later, self._open)
        self._settle(later[:agreed])
        self._open = later[agreed:]
        if len(self._clip) >= _LONGEST:
            return self._end_within_speech(self._best_cut())
        return []

    def _find_endpoint(self) -> int | None:
        """A sample of the clip within a long pause after speech. Without the detector, the words' times tell."""
        if not self._tracker:
            is_silent = self._settled and self._now - self._settled[-1].end >= self._endpoint / SAMPLE_RATE
            return len(self._clip) if is_silent and self._has_times and not self._open else None
        for start, end in (runs(~self._is_speech) * FRAME).tolist():
            is_last = end == len(self._is_speech) * FRAME
            if end - start >= self._endpoint and is_last:
                return len(self._clip)
            if end - start >= self._endpoint and start:
                return int(max(end - _BEFORE_SPEECH, (start + end) // 2))
        return None

    def _best_cut(self) -> int:
        """The middle of the longest pause, or else the quietest moment."""
        last = len(self._clip) - _LEAST_AFTER_A_CUT
        pauses = runs(~self._is_speech) * FRAME
        middles = pauses.sum(1) // 2
        lengths = (pauses[:, 1] - pauses[:, 0]) * (middles > _LEAST_BEFORE_A_CUT) * (middles < last)
        if lengths.any():
            return quietest(self._clip, *pauses[lengths.argmax()].clip(_LEAST_BEFORE_A_CUT, last).tolist())
        return quietest(self._clip, _LEAST_BEFORE_A_CUT, last)

    def _end_at_a_pause(self, cut: int) -> list[Transcript]:
        heard = self._words(self._clip[:cut])
        self._settle(heard[_matching_start(heard, self._settled) :])
        return self._end_segment(cut, words_before=len(self._settled))

    def _end_within_speech(self, cut: int) -> list[Transcript]:
        """The segment gets the settled words after the cut too. They stay, or they would be taken for new."""
        heard = self._words(self._clip[:cut])
        words_before = _matching_start(self._settled, heard)
        if words_before == len(self._settled):
            self._settle(heard[_matching_start(heard, self._settled) :])
            words_before = len(self._settled)
        return self._end_segment(cut, words_before)

    def _end_segment(self, cut: int, words_before: int) -> list[Transcript]:
        segment = self._transcript(self._new)._replace(delays=self._delays)
        self._new = []
        self._delays = []
        del self._settled[:words_before]
        if not self._settled:
            self._open = []
        self._drop(cut)
        return [segment] if segment.text else []

    def _transcript(self, words: list[Word]) -> Transcript:
        if not words:
            return Transcript([("", 0.0)])
        text = join(word.word for word in words)
        confidence = fmean(word.confidence for word in words)
        segment = Segment(words[0].start, words[-1].end, text)
        return Transcript([(text, 0.0)], words if self._has_times else None, confidence, [segment])

    def _settle(self, words: Sequence[Word]) -> None:
        self._settled += words
        self._new += words
        if self._has_times:
            self._delays += [self._now - word.end for word in words]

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
