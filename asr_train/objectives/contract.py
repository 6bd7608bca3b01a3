"""What the step asks of an objective."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.contract import Forward, Recogniser, Term


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["supervised"] = "supervised"


class Objective(Protocol):
    def prepare(self, forward: Forward, batch: Batch) -> Any:
        """Work that needs no gradient, done for all of a step's micro-batches before any loss."""

    def counts(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Tensor]: ...

    def losses(self, model: Recogniser, batch: Batch, prepared: Any) -> dict[str, Term]: ...
