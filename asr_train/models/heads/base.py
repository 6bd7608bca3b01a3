"""What a head offers. The step, decoding and the objectives know heads only through this class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.outputs import Encoded, Term
from asr_train.search.hypothesis import BeamSettings, Hypothesis, Word
from asr_train.search.sampling import Sampling
from asr_train.text.tokenizers import Tokenizer

Search = Callable[[Encoded, Batch], list[list[Hypothesis]]]  # gives each row's hypotheses, best first
Groups = list[list[list[int]]]  # for each row of a batch, equally many transcripts


class Head(ABC):
    """A head with weights of its own is also an `nn.Module`. One inside a pretrained network refers to that."""

    views = 1  # how many differently augmented copies of each clip its loss needs in training
    times_words = False  # whether it has `word_times`

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """For each of its terms, [rows] on the host: what each row adds to the denominator."""

    @abstractmethod
    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        """With `views` above 1, in training, `encoded` holds all rows of the first view, then those of the next."""

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Whether each clip's transcript has a finite loss. `repeats` counts tokens that equal the one before."""
        return np.ones(len(frames), bool)

    def cost(self, frames: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """What its loss costs for each clip, in samples of audio through the encoder. Small costs count as 0."""
        return np.zeros(len(frames), np.int64)

    def blocks(self) -> list[nn.Module]:
        """Its units of sharding, recomputation and compilation."""
        return []

    @abstractmethod
    def greedy(self, encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        """One hypothesis for each row."""

    @abstractmethod
    def beam_search(self, settings: BeamSettings, tokenizer: Tokenizer) -> Search:
        """Is called once, so it may load a language model. What it returns is called for each batch."""

    @abstractmethod
    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        """Of each row's token sequences, whose number may differ from row to row."""

    def confidences(self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis]) -> list[float]:
        """For each row, the probability of its hypothesis for each token, as a geometric mean."""
        totals = self.log_likelihoods(encoded, batch, [[each.tokens] for each in best])
        return [float(np.exp(total / max(len(each.tokens), 1))) for (total,), each in zip(totals, best, strict=True)]

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        raise NotImplementedError

    def prompted(self, hotwords: Sequence[str], tokenizer: Tokenizer) -> "Head | None":
        """A head with the same weights that is told these phrases before it writes. None if it takes no prompt."""
        return None

    def as_policy(self) -> "Policy | None":
        """None if it cannot be trained with DPO and GRPO."""
        return None


class ActionScores(NamedTuple):
    actions: Tensor  # [rows, group, actions]: log-probabilities, padded with 0
    real: Tensor  # [rows, group, actions]: false in the padding

    @property
    def totals(self) -> Tensor:
        return self.actions.sum(2)


class Policy(ABC):
    """A head as a distribution over transcripts, each a list of actions. This is how DPO and GRPO see it."""

    def actions(self, tokens: Sequence[int]) -> list[int]:
        """The actions that write these tokens and then stop."""
        return list(tokens)

    def tokens(self, actions: list[int]) -> list[int]:
        return actions

    @abstractmethod
    def score(self, encoded: Encoded, batch: Batch, groups: Groups, temperature: float = 1.0) -> ActionScores:
        """With gradients."""

    @abstractmethod
    def sample(self, encoded: Encoded, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        """A transcript for each of the [rows, group] seeds."""

    @abstractmethod
    def likeliest(self, encoded: Encoded, batch: Batch, beam: int) -> Groups:
        """Up to `beam` transcripts for each row, best first."""


def flattened(groups: Groups) -> tuple[list[int], list[list[int]]]:
    """The row of each transcript, and the transcripts."""
    return [row for row, group in enumerate(groups) for _ in group], [each for group in groups for each in group]
