"""What a transcript is worth in GRPO."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real

from rapidfuzz.distance import Levenshtein

from asr_train.core.errors import UserError
from asr_train.core.user_code import import_named
from asr_train.scoring.error_rates import UNITS

Reward = Callable[[str, str], float]  # of a hypothesis and its reference, both normalised


def find_reward(name: str) -> Reward:
    if name in UNITS:
        return partial(negative_error_rate, name)
    function = import_named(name, "objective.reward")
    if not callable(function):
        raise UserError(f"objective.reward={name}: that module has no such function.")

    def checked(hypothesis: str, reference: str) -> float:
        call = f"objective.reward: {name}({hypothesis!r}, {reference!r})"
        try:
            value = function(hypothesis, reference)
        except Exception as error:
            raise UserError(f"{call} raised {error!r}. It must return a number for any two texts.") from error
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(f"{call} gave {value!r}. It must return a finite number.")
        return float(value)

    checked("", "a")  # a wrong signature, or a failure on silence, shows before training
    return checked


def negative_error_rate(rate: str, hypothesis: str, reference: str) -> float:
    """As a fraction. Against an empty reference, each insertion counts as 1."""
    said = UNITS[rate](reference)
    return -Levenshtein.distance(said, UNITS[rate](hypothesis)) / max(len(said), 1)
