"""What an encoder offers."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.outputs import Encoded


class Encoder(nn.Module, ABC):
    """It is built from the model's config. Its states for a clip must not depend on the other clips in the batch."""

    width: int  # of a state
    skips_parameters = False  # true if a block may leave some of its parameters unused
    tracing_obstacle: str | None = None  # why it cannot be exported as one graph

    @abstractmethod
    def forward(self, batch: Batch) -> Encoded: ...

    @abstractmethod
    def output_frames(self, samples: Any) -> Any:
        """How many states it gives for clips of these lengths, which come as a tensor or as an array."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The units of sharding, recomputation and compilation. Every forward pass must call each of them."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """[rows] on the host for each term in `Encoded.terms`: what each row adds to its denominator."""
        return {}
