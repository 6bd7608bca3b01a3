"""The learning rate, a pure function of the step number."""

import math
from dataclasses import dataclass
from typing import Literal

from asr_train.core.errors import UserError
from asr_train.core.schema import Share, Whole


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["inverse_sqrt", "cosine", "linear", "constant"] = "inverse_sqrt"
    warmup_steps: Whole | Literal["auto"] = "auto"
    final_share: Share = 0.0

    def __post_init__(self) -> None:
        if self.final_share and self.name not in ("cosine", "linear"):
            raise UserError("schedule.final_share acts only with schedule=cosine or linear. Choose one, or remove it.")

    @property
    def follows_the_length(self) -> bool:
        return self.warmup_steps == "auto" or self.name in ("cosine", "linear")

    def warmup(self, total_steps: int) -> int:
        """By default a quarter of a short run, 200 steps of a middling one, and a fortieth of a long one."""
        if self.warmup_steps == "auto":
            return min(total_steps // 4, max(200, total_steps // 40), 25_000)
        return self.warmup_steps

    def factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rate. Steps count from 1, and the peak is at the last step of the warm-up."""
        peak = max(self.warmup(total_steps), 1)
        if step <= peak or self.name == "constant":
            return min(step / peak, 1.0)
        if self.name == "inverse_sqrt":
            return math.sqrt(peak / step)
        done = min((step - peak) / max(total_steps + 1 - peak, 1), 1.0)  # the last step still moves the weights
        if self.name == "linear":
            left = 1 - done
        else:
            left = (1 + math.cos(math.pi * done)) / 2
        return self.final_share + (1 - self.final_share) * left


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    peak_rate: float
    total_steps: int

    def rate(self, step: int) -> float:
        return self.peak_rate * self.config.factor(step, self.total_steps)
