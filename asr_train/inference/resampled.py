"""A stream for audio at any sample rate."""

import numpy as np
import soxr

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.corpus import AnyStream
from asr_train.inference.transcript import Transcript


class ResampledStream:
    def __init__(self, inner: AnyStream, sample_rate: int) -> None:
        self._inner = inner
        self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)

    def accept(self, samples: np.ndarray) -> list[Transcript]:
        """Takes any number of samples. Returns the segments that have ended."""
        return self._inner.accept(self._resampler.resample_chunk(samples))

    @property
    def partial(self) -> Transcript:
        return self._inner.partial

    @property
    def settled(self) -> str:
        return self._inner.settled

    def finish(self) -> list[Transcript]:
        rest = self._resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        return self._inner.accept(rest) + self._inner.finish()
