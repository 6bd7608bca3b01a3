"""How long a run is, how far it has come, and how its validations have scored."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from asr_train.core.schema import build
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.sampling.sampler import Position
from asr_train.training.config import TrainConfig

_FEWEST_VALIDATIONS = 5
_MOST_VALIDATIONS = 100
_SHORTEST_INTERVAL = 10
_LONGEST_INTERVAL = 5000
_STEPS_A_VALIDATED_STEP = 2  # decoding costs about a third of training, so validation takes a seventh of the time


@dataclass
class StepTotals:
    """Sums over the steps since the last logged row."""

    utterances: int = 0
    samples: int = 0
    padded_samples: int = 0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0

    @property
    def padding(self) -> float:
        if not self.padded_samples:
            return 0.0
        return 1 - self.samples / self.padded_samples

    @property
    def audio_seconds_per_second(self) -> float:
        return self.samples / SAMPLE_RATE / max(self.seconds, 1e-9)


@dataclass
class Progress:
    """A state of the checkpoints."""

    position: Position = field(default_factory=Position)
    window: StepTotals = field(default_factory=StepTotals)
    skipped_steps: int = 0
    skipped_utterances: int = 0
    skipped_in_epoch: int = 0
    skipped_seconds_in_epoch: float = 0.0
    nonfinite_steps_in_a_row: int = 0
    validation_due: bool = False  # true in a checkpoint made when a validation was interrupted
    validations_since_best: int = 0

    @property
    def epoch_of_last_step(self) -> int:
        """The position is in the next epoch once a step has ended one."""
        if self.position.step and not self.position.step_in_epoch:
            return self.position.epoch - 1
        return self.position.epoch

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
    """A state of the checkpoints, by which they are ranked."""

    by_step: dict[int, float | None] = field(default_factory=dict)  # lower is better

    def record(self, step: int, score: float | None) -> bool:
        """Notes a score, and returns whether it is the best so far."""
        improved = score is not None and all(each is None or score < each for each in self.by_step.values())
        self.by_step[step] = score
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {str(step): score for step, score in self.by_step.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_step = {int(step): score for step, score in state.items()}


@dataclass(frozen=True)
class Intervals:
    """How often a run logs and validates. By default that follows its length, and is the same in every resume."""

    total_steps: int
    epoch_steps: int  # in the first epoch; the others differ by a few
    log_interval: int
    validate_interval: int | None  # None: after each epoch

    @classmethod
    def of(cls, config: TrainConfig, total_steps: int, epoch_steps: int, valid_steps: float) -> Self:
        """`valid_steps` is how many steps' audio the validation sets hold."""
        log = config.log_interval
        if log == "auto":
            log = _round_down(min(math.isqrt(total_steps) / 2, 100))
        validate = config.validate_interval
        if validate == "auto":
            # Patience counts validations, which its user expects to be epochs.
            validate = None if config.early_stopping_patience else _interval(total_steps, epoch_steps, valid_steps)
        return cls(total_steps, epoch_steps, log, validate)

    def validates(self, step: int, ends_epoch: bool) -> bool:
        if self.validate_interval:
            return step % self.validate_interval == 0
        return ends_epoch

    def validations_after(self, step: int) -> int:
        """The number of validations after a step, with that of the last step."""
        interval = self.validate_interval or self.epoch_steps
        if step >= self.total_steps:
            return 0
        return (self.total_steps - 1) // interval - step // interval + 1


def _interval(total_steps: int, epoch_steps: int, valid_steps: float) -> int | None:
    spacing = _STEPS_A_VALIDATED_STEP * valid_steps
    if spacing > max(epoch_steps, _SHORTEST_INTERVAL):  # validating each epoch would take too long
        return math.ceil(total_steps / max(total_steps // spacing, 1))
    longest = min(max(total_steps // _FEWEST_VALIDATIONS, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
    if epoch_steps > longest:
        interval = max(_round_down(longest), math.ceil(valid_steps))  # no more audio is validated than trained on
        if interval < epoch_steps:
            return interval
        return None
    shortest = min(total_steps // _MOST_VALIDATIONS, longest)
    if epoch_steps < shortest:
        return shortest
    return None


def _round_down(number: float) -> int:
    """Rounds down to 1, 2 or 5 times a power of ten."""
    power = 10 ** int(math.log10(max(number, 1)))
    return max(each * power for each in (1, 2, 5) if each * power <= max(number, 1))
