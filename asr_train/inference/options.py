"""What a call says about its model and its decoding. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asr_train.core.errors import UserError
from asr_train.data.loading.workers import MOST_PROCESSES

EACH_CHANNEL = "each"


@dataclass(frozen=True)
class ModelChoice:
    """Which model to open, and where it runs."""

    name: str  # a model folder, a checkpoint, a run folder or a Hugging Face name
    trust_code: bool = False
    weights_from: Sequence[str] = ()  # where the sources of its frozen weights are now
    device: str = "cpu"  # `auto`, or any name that torch knows
    precision: str = "fp32"


@dataclass(frozen=True)
class DecodingOptions:
    """How one call decodes."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # `language`, and changes of the model's own
    batch_seconds: float | None = None  # by default, what the model and the device have room for
    workers: int | None = None  # processes that read the audio; by default, some beside a GPU
    each_channel: bool = False  # is a speaker, and is transcribed apart

    def __post_init__(self) -> None:
        if self.batch_seconds is not None and not self.batch_seconds > 0:
            raise UserError(f"batch_seconds is {self.batch_seconds}, but must be above 0.")
        if self.each_channel and (self.batch_seconds or self.workers):
            raise UserError("With --channel each, recordings go one by one. Leave out --batch-seconds and --workers.")
        if self.workers is not None and not (isinstance(self.workers, int) and 0 <= self.workers <= MOST_PROCESSES):
            raise UserError(f"workers is {self.workers!r}, but must be a whole number from 0 to {MOST_PROCESSES}.")

    @property
    def files(self) -> list[str]:
        """The files that the settings name, which no output may replace."""
        values = [self.settings.get("lm"), self.settings.get("hotwords")]
        return [value for value in values if isinstance(value, str)]
