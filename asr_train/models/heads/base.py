"""What a head offers. The step, decoding and the objectives know heads only through this class."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.outputs import Encoded, Term
from asr_train.search.beam import Beam
from asr_train.search.hypothesis import Hypothesis, SearchOptions, Word
from asr_train.search.sampling import Sampling
from asr_train.search.word_times import Clock
from asr_train.text.tokenizers import Tokenizer

Groups = list[list[list[int]]]  # for each row of a batch, equally many transcripts


class Head(ABC):
    """A head turns an encoder's output into losses and transcripts.

    One with weights of its own is also an `nn.Module`; one inside a pretrained network refers to that. Decoding never
    changes a head, so calls with different options may share it.
    """

    views = 1  # how many differently augmented copies of each clip its loss needs in training
    times_words = False  # whether it has `word_times`
    takes_lexicon = True  # whether its search can be limited to the words of an n-gram model

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """For each of its terms, [rows] on the host: what each row adds to the denominator."""

    @abstractmethod
    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        """Its terms of the loss. With `views` above 1, in training, `encoded` holds all rows of each view in turn."""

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
    def search(self, encoded: Encoded, batch: Batch, options: SearchOptions) -> list[list[Hypothesis]]:
        """Finds each row's hypotheses, best first."""

    @abstractmethod
    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        """The log-likelihoods of each row's token sequences, whose number may differ from row to row."""

    def confidences(self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis]) -> list[float]:
        """For each row, the probability of its hypothesis for each token, as a geometric mean."""
        totals = self.log_likelihoods(encoded, batch, [[each.tokens] for each in best])
        counts = [max(len(hypothesis.tokens), 1) for hypothesis in best]
        return [float(np.exp(total / count)) for (total,), count in zip(totals, counts, strict=True)]

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        """The words of each row's hypothesis, with their times. Only a head that `times_words` has them."""
        raise NotImplementedError

    def prompted(self, hotwords: Sequence[str], tokenizer: Tokenizer) -> "Head | None":
        """A head with the same weights that is told these phrases before it writes. None if it takes no prompt."""
        return None

    def expecting(self, tokens: Sequence[int]) -> "Head":
        """A head that finds the same hypotheses, and may find them sooner if they begin with these tokens."""
        return self

    def has_room_for(self, hotwords: Sequence[str], tokenizer: Tokenizer) -> bool:
        """Whether it takes a prompt, and these phrases fit in that."""
        try:
            return self.prompted(hotwords, tokenizer) is not None
        except UserError:
            return False

    def as_policy(self) -> "Policy | None":
        """The head as DPO and GRPO see it. None if they cannot train it."""
        return None


class FrameSynchronous(Head):
    """A head whose search reads one frame after another, and so can follow a stream: CTC or a transducer."""

    times_words = True
    frame_seconds: float | None = None  # only needed if the frames go on after the clip has ended

    @abstractmethod
    def new_beam(self, options: SearchOptions, length: float = math.inf) -> Beam:
        """An empty beam for a clip of so many frames, or for a stream."""

    @abstractmethod
    def advance(self, beams: Sequence[Any], encoded: Encoded) -> None:
        """Lets each row's beam read that row's frames, after those that it has read before."""

    def search(self, encoded: Encoded, batch: Batch, options: SearchOptions) -> list[list[Hypothesis]]:
        beams = [self.new_beam(options, length) for length in encoded.lengths.tolist()]
        self.advance(beams, encoded)
        return [beam.hypotheses() for beam in beams]

    def clocks(self, encoded: Encoded, batch: Batch) -> list[Clock]:
        """For each row, what turns its frames into seconds."""
        clocks = []
        for row, frames in zip(batch.rows, encoded.lengths.tolist(), strict=True):
            seconds = row.samples / SAMPLE_RATE
            clocks.append(Clock(self.frame_seconds or seconds / max(frames, 1), seconds))
        return clocks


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
        """The log-probability of each action of each transcript, with gradients."""

    @abstractmethod
    def sample(self, encoded: Encoded, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        """A transcript for each of the [rows, group] seeds."""

    @abstractmethod
    def likeliest(self, encoded: Encoded, batch: Batch, beam: int) -> Groups:
        """Up to `beam` transcripts for each row, best first."""


def flattened(groups: Groups) -> tuple[list[int], list[list[int]]]:
    """The row of each transcript, and the transcripts."""
    owners = [row for row, group in enumerate(groups) for _ in group]
    transcripts = [transcript for group in groups for transcript in group]
    return owners, transcripts
