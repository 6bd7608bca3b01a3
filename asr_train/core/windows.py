"""What a model must know and offer if it reads long audio a window at a time, as Whisper does.

The work itself is done in `asr_train.longform`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

WHOLE_SEGMENT = 5.0  # seconds; a segment of up to this length is never split


class WindowRules(NamedTuple):
    """How a model's training clips are joined into windows."""

    samples: int  # in a window
    tokens: int  # the most that its target may have
    join_share: float  # of the audio; the other shares are of the examples
    timestamp_share: float
    prompt_share: float
    no_speech_share: float
    split_seconds: float | None = None  # a longer utterance is taught as several segments


class TimedTokens(NamedTuple):
    """A segment's tokens, with its times in seconds from the start of its window."""

    start: float
    end: float | None  # None if the window ends before the segment does
    tokens: Sequence[int]


class WindowTranscript(NamedTuple):
    """What is said in a row that is a window, and how it is to be written. Without segments, it has no speech."""

    timed: bool = False  # whether it is written with timestamps
    segments: Sequence[TimedTokens] = ()
    earlier: Sequence[TimedTokens] = ()  # the text before it, as a prompt
    ids: Sequence[str] = ()  # of the utterances that the window holds whole
    samples: int = 0  # of those


class WindowReader(ABC):
    """A head whose timestamps say how far it got. Its searches write them for rows whose `window` is timed."""

    reads_windows: bool  # false for a model that was fine-tuned without timestamps

    @abstractmethod
    def segments(self, tokens: Sequence[int]) -> list[TimedTokens]:
        """The segments of a hypothesis with timestamps."""
