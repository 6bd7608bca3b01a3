"""Listens to a live recording ahead of the model: notes when someone speaks, and raises very quiet speech."""

from bisect import bisect_left

import numpy as np

from asr_train.audio.levels import gain_for
from asr_train.audio.speech import FRAME, SpeechTracker
from asr_train.core.utterance import SAMPLE_RATE

_SURE_FRAMES = 16


class Listener:
    """Its results do not depend on how the recording is cut into pieces."""

    def __init__(self) -> None:
        self._tracker = SpeechTracker()
        self._speech: list[float] = []  # the second at which each frame of speech ends
        self._frames = 0  # that have been judged
        self._unjudged = np.zeros(0, np.float32)
        self._peak = 0.0
        self._speech_frames = 0
        self._gain = 1.0  # of the frame that has not ended
        self._offset = 0.0  # the mean of the judged samples, which must not be raised with them

    def accept(self, samples: np.ndarray) -> np.ndarray:
        """Takes any number of samples, and returns them at the level that the model should hear.

        They are raised only after half a second of speech, since the breath before loud speech is as quiet.
        """
        is_speech = self._tracker.accept(samples)
        waiting = len(self._unjudged)
        audio = np.concatenate([self._unjudged, samples])
        judged = len(is_speech) * FRAME
        self._unjudged = audio[judged:]
        gains = [self._gain]
        offsets = [self._offset]
        for frame, has_speech in zip(audio[:judged].reshape(-1, FRAME), is_speech, strict=True):
            self._note(has_speech)
            mean = float(frame.mean())
            self._offset += (mean - self._offset) / self._frames
            self._peak = max(self._peak, float(np.abs(frame - mean).max()))
            if self._speech_frames >= _SURE_FRAMES:
                self._gain = gain_for(self._peak)
            gains.append(self._gain)
            offsets.append(self._offset)
        if max(gains) == 1:
            return samples
        gain, offset = np.repeat(np.array([gains, offsets], np.float32), FRAME, 1)[:, waiting : len(audio)]
        return np.where(gain > 1, ((samples - offset) * gain).clip(-1, 1), samples)

    def finish(self) -> None:
        for has_speech in self._tracker.finish():
            self._note(has_speech)

    def heard_speech(self, start: float, end: float) -> bool:
        """Whether there was speech between these seconds."""
        place = bisect_left(self._speech, start)
        return place < len(self._speech) and self._speech[place] <= end

    def forget_before(self, seconds: float) -> None:
        del self._speech[: bisect_left(self._speech, seconds)]

    def _note(self, has_speech: bool) -> None:
        self._frames += 1
        if has_speech:
            self._speech_frames += 1
            self._speech.append(self._frames * FRAME / SAMPLE_RATE)
