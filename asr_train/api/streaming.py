"""Transcribing audio as it arrives, from Python."""

from typing import Any

from asr_train.api.samples import single_channel
from asr_train.core.errors import UserError
from asr_train.inference.corpus import AnyStream
from asr_train.inference.resampled import ResampledStream
from asr_train.inference.transcript import Transcript
from asr_train.search.hypothesis import Segment
from asr_train.text.scripts import join


class Stream:
    """One recording or microphone. `LoadedModel.stream` makes it."""

    def __init__(self, inner: AnyStream, sample_rate: int) -> None:
        self._inner = ResampledStream(inner, sample_rate)
        self._is_finished = False
        self.segments: list[Segment] = []  # those that have ended, each with `start`, `end` and `text`

    def accept(self, samples: Any) -> list[Segment]:
        """Takes any number of mono floating-point samples in [-1, 1]. Returns the segments that they have ended."""
        if self._is_finished:
            raise UserError("This stream is finished. Start another with `model.stream()`.")
        return self._keep(self._inner.accept(single_channel(samples)))

    @property
    def partial(self) -> str:
        """The text since the last endpoint, which may still change."""
        if self._is_finished:
            return ""
        return self._inner.partial.text

    @property
    def settled(self) -> str:
        """All text so far that will not change."""
        texts = [each.text for each in self.segments]
        if not self._is_finished:
            texts.append(self._inner.settled)
        return join(texts)

    @property
    def text(self) -> str:
        """All text so far."""
        return join([*(each.text for each in self.segments), self.partial])

    def finish(self) -> str:
        """Decodes the rest of the audio, and returns all text."""
        if not self._is_finished:
            self._keep(self._inner.finish())
            self._is_finished = True
        return self.text

    def _keep(self, ended: list[Transcript]) -> list[Segment]:
        segments = [segment for transcript in ended for segment in transcript.segments or ()]
        self.segments += segments
        return segments
