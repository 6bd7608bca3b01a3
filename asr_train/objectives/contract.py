"""What the step asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Term
from asr_train.scoring.error_rates import Pair

# All ranks must enter it together. Inside, each may run the model any number of times, without gradients.
Evaluating = Callable[[], AbstractContextManager[Forward]]


class Objective(ABC):
    training_mode = True  # false keeps the model in evaluation mode: no dropout, LayerDrop or SpecAugment
    repeats = 1  # how many steps in a row get the same clips
    takes_windows = False  # whether clips may come joined and timed, which only the model's own losses understand

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[Any]:
        """Work that needs no gradient, for each of a step's micro-batches, before any loss."""
        return [None] * len(batches)

    @abstractmethod
    def counts(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def losses(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Term]: ...

    def judge(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """What to add to the row of a validation that gave these transcripts."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What this rank must remember for the next step, as JSON. The ranks' entries are saved as one mapping."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass
