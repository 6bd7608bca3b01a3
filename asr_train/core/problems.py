"""What can be wrong with an utterance."""

from enum import StrEnum
from typing import NamedTuple

HOW_TO_CUT = "`asr-train align` cuts long recordings by their transcripts"


class Reason(StrEnum):
    """Code decides by the member. Its value is what users read, in messages and in skipped.jsonl."""

    MISSING_AUDIO = "missing audio"
    UNREADABLE_AUDIO = "unreadable audio"
    EMPTY_AUDIO = "empty audio"
    AUDIO_TOO_SHORT = "audio too short"
    AUDIO_TOO_LONG = "audio too long"
    LONG_RECORDING = "longer than the 30 s that Whisper takes"
    AUDIO_CHANGED = "audio changed since it was indexed"
    SILENT_AUDIO = "silent audio"
    CLIPPED_AUDIO = "clipped audio"
    FALSE_DURATION = "false duration"
    DUPLICATE_ID = "duplicate ID"
    NO_TRANSCRIPT = "no transcript"
    EMPTY_TRANSCRIPT = "empty transcript"
    IMPLAUSIBLE_TRANSCRIPT = "implausibly long transcript"
    DOUBLED_QUOTES = "doubled quotes"
    OUTSIDE_VOCABULARY = "characters outside the vocabulary"
    DOES_NOT_FIT = "target or audio too long for the model"
    SHARED_AUDIO = "shared audio"
    SHARED_SPEAKER = "shared speaker"
    FILTERED = "dropped by"
    UNREADABLE_FOR_TEACHER = "dropped as unreadable for the teacher"

    @property
    def leaves_no_audio(self) -> bool:
        """Whether there is nothing to transcribe."""
        return self in (
            Reason.MISSING_AUDIO,
            Reason.UNREADABLE_AUDIO,
            Reason.EMPTY_AUDIO,
            Reason.AUDIO_TOO_SHORT,
            Reason.AUDIO_TOO_LONG,
            Reason.AUDIO_CHANGED,
        )


class Problem(NamedTuple):
    """Training skips an utterance whose problem makes it unusable, and only warns of the other problems."""

    id: str
    reason: Reason
    detail: str = ""
    unusable: bool = True
    setting: str = ""  # with Reason.FILTERED: the `key=value` that dropped the utterance

    @property
    def cause(self) -> str:
        """The reason as it is shown."""
        return f"{self.reason} {self.setting}".rstrip()

    def as_row(self) -> dict[str, str]:
        return {"id": self.id, "reason": self.cause, "detail": self.detail}
