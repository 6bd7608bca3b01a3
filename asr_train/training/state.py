"""All that a run must remember besides its weights and optimizer. This is state.json."""

from dataclasses import dataclass, field
from typing import Any

from asr_train.data.sampler import Position
from asr_train.engine.precision import LossScaleState


@dataclass
class Window:
    """Sums over the steps since the last logged row."""

    utterances: int = 0
    samples: int = 0
    padded_samples: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0


@dataclass
class RunState:
    position: Position = field(default_factory=Position)
    optimizer_steps: int = 0
    loss_scale: LossScaleState | None = None
    window: Window = field(default_factory=Window)
    skipped_steps: int = 0
    skipped_utterances: int = 0
    skipped_in_epoch: int = 0
    nonfinite_steps_in_a_row: int = 0
    validation_due: bool = False  # true in a checkpoint made when a validation was interrupted
    scores: dict[str, float | None] = field(default_factory=dict)  # by step
    validations_since_best: int = 0
    objective: dict[str, Any] = field(default_factory=dict)

    @property
    def scores_by_step(self) -> dict[int, float | None]:
        return {int(step): score for step, score in self.scores.items()}

    def record_score(self, score: float | None) -> None:
        earlier = [each for each in self.scores.values() if each is not None]
        improved = score is not None and all(score < each for each in earlier)
        self.validations_since_best = 0 if improved else self.validations_since_best + 1
        self.scores[str(self.position.step)] = score
