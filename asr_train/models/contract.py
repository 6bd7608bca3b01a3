"""What a model must offer to be trained, saved and decoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class ModelConfig:
    family: str = "conformer"
    freeze: list[str] = field(default_factory=list)


class Term(NamedTuple):
    """One part of the loss. The step divides the sum over all ranks by the term's count over all ranks."""

    sums: Tensor  # [rows], float32: never a mean
    coefficient: float = 1.0


class Recogniser(nn.Module, ABC):
    """A model's output for a clip must not depend on the other clips in its batch."""

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    vocabulary_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of the weights whose meaning depends on the tokenizer

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """[rows] on the host for each term: what each row adds to its denominator. Runs no forward pass."""

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Term]: ...

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The units of sharding, recomputation and compilation. Every forward pass must call each of them."""

    @property
    def skips_parameters(self) -> bool:
        """Whether a block may leave some of its parameters unused, as LayerDrop and idle experts do."""
        return False

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Whether each clip can be trained on, given its length, its tokens, and how many repeat the one before."""
        return np.ones(len(samples), bool)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        """How many samples the model computes for each clip."""
        return samples

    def weights(self) -> dict[str, Tensor]:
        """Parameters and saved buffers by name. A tied weight appears once, under its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())


@runtime_checkable
class CtcModel(Protocol):
    blank: int

    def ctc_scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Log-probabilities [rows, frames, classes] in float32, and [rows] frame counts on the host."""


def ctc_sums(scores: Tensor, frames: Tensor, batch: Batch, blank: int) -> Tensor:
    """[rows]: the negative log-likelihood of each row's tokens."""
    targets = torch.tensor([token for row in batch.rows for token in row.tokens], dtype=torch.long)
    if torch.are_deterministic_algorithms_enabled():
        scores = scores.cpu()  # CUDA's CTC gradient is not deterministic
    targets = targets.to(scores.device, non_blocking=True)
    sums = nn.functional.ctc_loss(scores.transpose(0, 1), targets, frames, batch.token_lengths, blank, "none")
    return batch.on_device(sums)
