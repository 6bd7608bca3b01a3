"""What a head offers if it reads long audio a window at a time, and says by timestamps how far it got."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from asr_train.core.batch import Batch, TimedTokens
from asr_train.models.outputs import Encoded


class WindowProbe(NamedTuple):
    """What a model makes of a window before it writes."""

    no_speech: float  # a probability
    language: str


class WindowReader(ABC):
    """Its searches write timestamps for rows whose `window` is timed."""

    reads_windows: bool  # false for a model that was fine-tuned without timestamps

    @abstractmethod
    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]: ...

    @abstractmethod
    def has_failed(self, tokens: Sequence[int]) -> bool:
        """Whether a hypothesis loops, or never ends."""

    @abstractmethod
    def impressions(self, encoded: Encoded, batch: Batch) -> list[WindowProbe]: ...
