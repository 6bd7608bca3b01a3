"""The `checkpoint` and `init_from` settings."""

from dataclasses import dataclass, field
from typing import Literal

from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Fraction, Positive
from asr_train.scoring.verdict import Metric


@dataclass(frozen=True)
class CheckpointConfig:
    interval: Count | None = 1000
    minutes: Positive | None = 30.0
    keep_nbest_models: Count = 5
    avg_nbest_model: Count = 5
    metric: Metric = "auto"
    valid_set: str | None = None
    excludes: list[str] = field(default_factory=list)
    background: bool = True
    final: Literal["auto", "average", "best", "last"] = "auto"
    start_share: Fraction | Literal["auto"] = "auto"
    keep_optimizer_states: Count | None = None  # in so many of the newest checkpoints; by default in all
    check_space: bool = True


@dataclass(frozen=True)
class InitConfig:
    path: str | None = None
    excludes: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.excludes or self.rename) and not self.path:
            raise UserError(
                "init_from.excludes or rename is set without init_from.path. Name the weights to start from."
            )
