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
    text: str | None = None  # None means not transcribed, which differs from an empty transcript
    speaker: str | None = None
    language: str | None = None
    prompt: str | None = None
    task: str | None = None
    stated_duration: float | None = None  # what the manifest claims; it is compared with the audio and never relied on
    # The annotations start here. A text or a flag that is appended is read from manifests under its own name, and is
    # indexed, fingerprinted, listed and packed, without a change anywhere else.
    rejected: str | None = None  # a wrong transcript, for DPO
    model_labelled: bool = False  # whether a model wrote `text`

    @property
    def annotations(self) -> dict[str, str | bool]:
        """Those that are set."""
        return {name: value for name in ANNOTATIONS if (value := getattr(self, name))}


# Each annotation with its value when it is not set.
ANNOTATIONS = {
    name: Utterance._field_defaults[name] for name in Utterance._fields[Utterance._fields.index("rejected") :]
}
