"""An utterance's metadata. It refers to audio and never holds samples."""

from typing import NamedTuple

SAMPLE_RATE = 16_000


class AudioRef(NamedTuple):
    path: str
    start: float = 0.0
    duration: float | None = None  # None: to the end of the recording
    channel: int | None = None  # None: the mean of all channels
    offset: int | None = None  # with size, the bytes of a member of a tar shard
    size: int | None = None
    command: bool = False  # path is a shell command that prints the audio

    @property
    def place(self) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        return "the output of its command" if self.command else self.path


class Utterance(NamedTuple):
    id: str
    audio: AudioRef
    text: str | None = None  # None: not transcribed, which differs from an empty transcript
    speaker: str | None = None
    language: str | None = None
    prompt: str | None = None
    task: str | None = None
    stated_duration: float | None = None  # what the manifest claims; checked, never trusted
    rejected: str | None = None  # a wrong transcript, for DPO
    model_labelled: bool = False  # whether `text` is a model's, not a person's


class Problem(NamedTuple):
    """What is wrong with one utterance. Training skips the unusable ones and warns of the rest."""

    id: str
    reason: str
    detail: str = ""
    unusable: bool = True
