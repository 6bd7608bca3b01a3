"""How often a run logs and validates. By default that follows its length, and is the same in every resume."""

import math
from dataclasses import dataclass
from typing import Self

from asr_train.training.config import TrainConfig

_FEWEST_VALIDATIONS = 5
_MOST_VALIDATIONS = 100
_SHORTEST_INTERVAL = 10
_LONGEST_INTERVAL = 5000


@dataclass(frozen=True)
class Intervals:
    total_steps: int
    epoch_steps: int  # in the first epoch; the others differ by a few
    log_interval: int
    validate_interval: int | None  # None: after each epoch

    @classmethod
    def of(cls, config: TrainConfig, total_steps: int, epoch_steps: int, valid_steps: float) -> Self:
        """`valid_steps`: how many steps' audio the validation sets hold."""
        log = config.log_interval
        validate = config.validate_interval
        if log == "auto":
            log = _round_down(min(math.isqrt(total_steps) / 2, 100))
        if validate == "auto":
            # Patience counts validations, which its user expects to be epochs.
            validate = None if config.early_stopping_patience else _interval(total_steps, epoch_steps, valid_steps)
        return cls(total_steps, epoch_steps, log, validate)

    def validates(self, step: int, ends_epoch: bool) -> bool:
        if self.validate_interval:
            return step % self.validate_interval == 0
        return ends_epoch

    def validations_after(self, step: int) -> int:
        """The last step's included."""
        interval = self.validate_interval or self.epoch_steps
        if step >= self.total_steps:
            return 0
        return (self.total_steps - 1) // interval - step // interval + 1


def _interval(total_steps: int, epoch_steps: int, valid_steps: float) -> int | None:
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
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** int(math.log10(max(number, 1)))
    return max(each * power for each in (1, 2, 5) if each * power <= max(number, 1))
