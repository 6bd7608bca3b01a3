"""The `train` settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from asr_train.core.schema import Count, NonNegative, Positive, up_to


@dataclass(frozen=True)
class TrainConfig:
    max_steps: Count | None = None
    max_epoch: Count | None = None
    default_epochs: Count | Literal["auto"] = 50  # for a run with neither limit
    max_minutes: Positive | None = None
    accum_grad: Annotated[int, up_to(65_536)] | Literal["auto"] = 1
    grad_clip: NonNegative = 5.0
    barrier: bool = True
    log_interval: Count | Literal["auto"] = "auto"
    validate_interval: Count | Literal["auto"] | None = "auto"  # None: after each epoch
    validate_first: bool | Literal["auto"] = "auto"
    early_stopping_patience: Count | None = None
    max_nonfinite_steps: Count = 10
    startup_timeout_seconds: Positive = 3600.0
    step_timeout_seconds: Positive = 300.0
    save_timeout_seconds: Positive = 1800.0
    keep_frozen_mb: NonNegative | Literal["auto"] = "auto"
    gc_interval: Count = 200
    profile_steps: list[Count] = field(default_factory=list)
    tensorboard: bool = True
    trackers: list[str] = field(default_factory=list)
    tracker_project: str = "asr_train"
    report: bool = True
    estimate_time: bool = True

    @property
    def epoch_limit(self) -> int | None:
        if self.max_epoch or self.max_steps:
            return self.max_epoch
        return int(self.default_epochs)
