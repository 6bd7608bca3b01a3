"""How far a run has come, and how its validations have scored. Each is a named state of its checkpoints."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from asr_train.core.schema import build
from asr_train.data.sampling.sampler import Position
from asr_train.training.config import TrainConfig


@dataclass
class Window:
    """Sums over the steps since the last logged row."""

    utterances: int = 0
    samples: int = 0
    padded_samples: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0


@dataclass
class Progress:
    position: Position = field(default_factory=Position)
    window: Window = field(default_factory=Window)
    skipped_steps: int = 0
    skipped_utterances: int = 0
    skipped_in_epoch: int = 0
    nonfinite_steps_in_a_row: int = 0
    validation_due: bool = False  # true in a checkpoint made when a validation was interrupted
    validations_since_best: int = 0

    def has_stalled(self, config: TrainConfig) -> bool:
        return self.validations_since_best >= (config.early_stopping_patience or math.inf)

    def has_reached_the_end(self, config: TrainConfig) -> bool:
        return (
            self.position.step >= (config.max_steps or math.inf)
            or self.position.epoch >= (config.epoch_limit or math.inf)
            or self.has_stalled(config)
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(build(Progress, state)))


@dataclass
class ValidationScores:
    by_step: dict[int, float | None] = field(default_factory=dict)  # lower is better

    def record(self, step: int, score: float | None) -> bool:
        """Returns whether it is the best so far."""
        improved = score is not None and all(each is None or score < each for each in self.by_step.values())
        self.by_step[step] = score
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {str(step): score for step, score in self.by_step.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_step = {int(step): score for step, score in state.items()}
