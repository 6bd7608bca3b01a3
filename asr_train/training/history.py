"""The validations that the end of a run needs again."""

from dataclasses import dataclass, field
from typing import Any

from asr_train.scoring.error_rates import Pair
from asr_train.storage.jsonl import finite
from asr_train.training.validation import Validation


@dataclass
class ValidationHistory:
    """That of the starting weights is a state of the checkpoints. Any other can be made again from its checkpoint."""

    decoding: dict[str, Any]  # the run's present settings
    start: dict[str, Any] = field(default_factory=dict)
    by_step: dict[int, Validation] = field(default_factory=dict)  # the best and the latest

    def note_start(self, validation: Validation) -> None:
        heard = [pair.hypothesis for pair in validation.ranking.pairs]
        self.start = {"rows": [each.row for each in validation.sets], "heard": heard, "decoding": self.decoding}

    def note(self, step: int, validation: Validation, best: list[int]) -> None:
        self.by_step = {each: self.by_step[each] for each in best[:1] if each in self.by_step} | {step: validation}

    def pairs_at_the_start(self, later: list[Pair]) -> list[Pair]:
        return [pair._replace(hypothesis=heard) for pair, heard in zip(later, self.start["heard"], strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return finite(self.start)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start = state
