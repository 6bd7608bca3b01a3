"""What a model must offer to be trained, saved and decoded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.prefixes import plain_name
from asr_train.text.tokenizers import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class ModelConfig:
    family: str = "conformer"
    freeze: list[str] = field(default_factory=list)


class Predictions(NamedTuple):
    """What a term was computed from, for a teacher's to be compared with."""

    logits: Tensor  # [rows, frames or tokens, classes]
    lengths: Tensor  # [rows], on the host: how many of those are real


class Term(NamedTuple):
    """One part of the loss. The step divides the sum over all ranks by the term's count over all ranks."""

    sums: Tensor  # [rows], float32: never a mean
    coefficient: float | None = 1.0  # None: a measure, which is logged under its name and is no part of the loss
    predictions: Predictions | None = None


@dataclass(frozen=True)
class Origin:
    """Where a model's pretrained parts come from. By default, from what the config names."""

    sources: dict[str, str] = field(default_factory=dict)  # by part: the name or path that a model folder recorded
    settings: Path | None = None  # a model folder that holds all weights, so that the sources are not needed


class Recogniser(nn.Module, ABC):
    """A model's output for a clip must not depend on the other clips in its batch."""

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    vocabulary_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of the weights whose meaning depends on the tokenizer
    longest_clip = 120 * 16_000  # longer audio is transcribed in pieces

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.sources: dict[str, str] = {}  # by part: where pretrained weights came from
        self.pretrained: set[str] = set()  # the names of those weights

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

    @property
    def generates(self) -> bool:
        """Whether `start_generation(batch)` gives a `Generation`."""
        return hasattr(self, "start_generation")

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Whether each clip can be trained on, given its length, its tokens, and how many repeat the one before."""
        return np.ones(len(samples), bool)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        """How many samples the model computes for each clip."""
        return samples

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        """Refuses a data set's languages or tasks, before any of it is used. None stands for rows without one."""

    def head_weights(self, head: str) -> list[str]:
        """Prefixes of the weights that only the head "ctc" or "decoder" uses, in a model that has both."""
        return []

    def thaw_steps(self) -> dict[str, int]:
        """Prefixes of weights that rest, each with its last step of rest. The model gives them no gradient."""
        return {}

    def default_excludes(self) -> list[str]:
        """Frozen, pretrained weights that checkpoints leave out without being asked."""
        return []

    @classmethod
    def own_tokenizer(cls, config: Any) -> Tokenizer | None:
        """The tokenizer that comes with pretrained weights."""
        return None

    @classmethod
    def create(cls, config: Any, tokenizer: Tokenizer, origin: Origin) -> Self:
        return cls(config, tokenizer)

    def save_settings(self, folder: Path) -> None:
        """Writes what `create` will need besides the config and the tokenizer."""

    def weights(self, aliases: bool = False) -> dict[str, Tensor]:
        """Parameters and saved buffers by plain name. Without `aliases`, a tied weight has only its first name."""
        named = {plain_name(name): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        first_names = {id(tensor): name for name, tensor in reversed(named.items())}
        return {name: tensor for name, tensor in named.items() if aliases or first_names[id(tensor)] == name}


@runtime_checkable
class CtcModel(Protocol):
    blank: int

    def ctc_scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Log-probabilities [rows, frames, classes] in float32, and [rows] frame counts on the host."""


class Generation(NamedTuple):
    logits: Tensor  # [rows, classes], for the first token
    # Takes the next token of each hypothesis, and the row of the last logits that each continues (None: the same
    # rows). Returns their logits, and keeps the KV cache.
    advance: Callable[[Tensor, Tensor | None], Tensor]
    end: int
    limits: list[int]  # the most tokens that each row may get


@runtime_checkable
class TokenModel(Protocol):
    """A model that `generates` and can also score given transcripts, as DPO and GRPO need."""

    end: int

    def token_logits(self, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        """[targets, positions, classes]: at each position, the prediction of that token of the target.

        `owners` names each target's row, whose audio is encoded once for all of its targets.
        """

    def start_sampling(self, batch: Batch) -> Generation:
        """Generation from the very distribution that `token_logits` gives."""


class Forward(Protocol):
    """Calls `compute(model, batch)` on the model's device; in training, inside the engine's wrapper and autocast."""

    def __call__(self, compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T: ...


@runtime_checkable
class SpeechEncoder(Protocol):
    """A model whose encoder can serve a speech LLM."""

    width: int

    def encode(self, batch: Batch) -> Tensor:
        """[rows, frames, width]"""

    def output_frames(self, samples: Any) -> Any:
        """How many of those frames are real, for a tensor or an array of lengths."""

    def keep_encoder_only(self) -> None: ...


def ctc_sums(
    scores: Tensor, frames: Tensor, batch: Batch, blank: int, transcripts: Sequence[Sequence[int]] | None = None
) -> Tensor:
    """[rows]: the negative log-likelihood of each transcript, which by default is the row's own."""
    transcripts = transcripts or [row.tokens for row in batch.rows]
    targets = torch.tensor([token for each in transcripts for token in each], dtype=torch.long)
    lengths = torch.tensor([len(each) for each in transcripts])
    if torch.are_deterministic_algorithms_enabled():
        scores = scores.cpu()  # CUDA's CTC gradient is not deterministic
    targets = targets.to(scores.device, non_blocking=True)
    sums = nn.functional.ctc_loss(scores.transpose(0, 1), targets, frames, lengths, blank, "none")
    return batch.on_device(sums)


def token_sums(logits: Tensor, targets: list[list[int]], batch: Batch, smoothing: float = 0.0) -> Tensor:
    """[rows]: the cross-entropy of each row's targets, which start at position 0 of [rows, positions, classes]."""
    padded = batch.padded(targets, -100)
    scores = logits.float().flatten(0, 1)
    each = nn.functional.cross_entropy(scores, padded.flatten(), reduction="none", label_smoothing=smoothing)
    return each.view_as(padded).sum(1)
