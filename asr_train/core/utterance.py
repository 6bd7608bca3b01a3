"""An utterance's metadata, which refers to audio and never holds samples, and what can be wrong with it."""

from enum import StrEnum
from typing import Any, NamedTuple

SAMPLE_RATE = 16_000
DEFAULT_BATCH_SECONDS = 120.0  # of audio that is decoded at once


class AudioRef(NamedTuple):
    path: str
    start: float = 0.0
    duration: float | None = None  # None: to the end of the recording
    channel: int | None = None  # None: the mean of all channels
    offset: int | None = None  # with size, the bytes of a clip within a larger file, or of its row group
    size: int | None = None
    command: bool = False  # path is a shell command that prints the audio
    speed: float = 1.0  # at which the recording is played; start and duration count the time of that playing
    gain: float = 1.0
    column: str | None = None  # with the next two, the cell of a Parquet file that holds the clip
    row_group: int = 0
    row: int = 0  # within that group
    member: str | None = None  # its name in a tar file that was not opened to learn its place
    remote: int = 0  # if path is a URL that may be read: tells this reading of the data from others in the block cache
    is_unmeasured: bool = False  # its length was taken from the manifest

    @property
    def place(self) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        if self.column:
            return f"{self.path} (row {self.row} of row group {self.row_group})"
        if self.member:
            return f"{self.path} (member {self.member})"
        if self.command:
            return "the output of its command"
        return self.path

    @property
    def recording(self) -> str | None:
        """A name for the recording that it is a part of. None if it is a whole one."""
        if self.start or self.duration:
            return f"{self.path} {self.offset} {self.member} {self.row}"
        return None

    @property
    def is_changed(self) -> bool:
        return (self.speed, self.gain) != (1, 1)

    def as_stored(self) -> "AudioRef":
        """The same frames, at their own speed and volume."""
        return self._replace(
            start=self.start * self.speed, duration=self.duration and self.duration * self.speed, speed=1.0, gain=1.0
        )

    def whole(self) -> "AudioRef":
        """The recording that it lies in."""
        return self._replace(start=0.0, duration=None, channel=None, speed=1.0, gain=1.0)


class Utterance(NamedTuple):
    id: str
    audio: AudioRef
    text: str | None = None  # None means not transcribed, which differs from an empty transcript
    speaker: str | None = None
    language: str | None = None
    prompt: str | None = None
    task: str | None = None
    stated_duration: float | None = None  # what the manifest claims; it is always compared with the audio
    other_columns: dict[str, Any] | None = None  # those of its row that have no role, as JSON's values
    # The annotations start here. A text or a flag that is appended is read from manifests under its own name, and is
    # indexed, fingerprinted, listed and packed, without a change anywhere else.
    rejected: str | None = None  # a wrong transcript, for DPO
    model_labelled: bool = False  # whether a model wrote `text`

    @property
    def annotations(self) -> dict[str, str | bool]:
        """The annotations that are set."""
        return {name: getattr(self, name) for name in ANNOTATIONS if getattr(self, name)}


# Each annotation with its value when it is not set.
ANNOTATIONS = {
    name: Utterance._field_defaults[name] for name in Utterance._fields[Utterance._fields.index("rejected") :]
}


HOW_TO_CUT = "`asr-train align` cuts long recordings with a model that understands them"


class Reason(StrEnum):
    """Code decides by the member. Its value is what users read, in messages and in skipped.jsonl."""

    MISSING_AUDIO = "missing audio"
    UNREADABLE_AUDIO = "unreadable audio"
    EMPTY_AUDIO = "empty audio"
    AUDIO_TOO_SHORT = "audio too short"
    AUDIO_TOO_LONG = "audio too long"
    AUDIO_CHANGED = "audio changed since it was indexed"
    SILENT_AUDIO = "silent audio"
    CLIPPED_AUDIO = "clipped audio"
    FALSE_DURATION = "false duration"
    LISTED_TWICE = "listed twice"
    NO_TRANSCRIPT = "no transcript"
    EMPTY_TRANSCRIPT = "empty transcript"
    IMPLAUSIBLE_TRANSCRIPT = "implausibly long transcript"
    NOT_SPEECH = "text that is not speech"
    OTHER_SCRIPT = "text in another script than its language's"
    ROMANISED = "text in Latin letters, unlike its language"
    TRANSLATION = "a corpus of translations"
    ALREADY_CUT = "times of a clip that is already cut"
    OUTSIDE_VOCABULARY = "characters outside the vocabulary"
    DOES_NOT_FIT = "target or audio too long for the model"
    NOT_ALIGNED = "a long clip that could not be aligned"
    PARTLY_ALIGNED = "parts of a long clip that could not be aligned"
    SHARED_AUDIO = "shared audio"
    SHARED_SPEAKER = "shared speaker"
    FILTERED = "dropped by"
    UNREADABLE_FOR_TEACHER = "dropped as unreadable for the teacher"

    @property
    def is_of_the_content(self) -> bool:
        """Whether it is a judgement of the text, which a user may overrule."""
        return self in (Reason.NOT_SPEECH, Reason.OTHER_SCRIPT, Reason.ROMANISED)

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
    seconds: float = 0.0  # of audio that training loses by it, where that is known

    @property
    def cause(self) -> str:
        """The reason as it is shown."""
        return f"{self.reason} {self.setting}".rstrip()

    def as_row(self) -> dict[str, str]:
        return {"id": self.id, "reason": self.cause, "detail": self.detail}
