"""Connectionist temporal classification (Graves et al., 2006)."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.heads.base import ActionScores, FrameSynchronous, Groups, Policy, flattened
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.banning import without_tokens
from asr_train.search.beam import CtcBeam, GreedyCtcBeam
from asr_train.search.hypothesis import Hypothesis, SearchOptions, Word
from asr_train.search.sampling import Sampling
from asr_train.search.word_times import timed_words
from asr_train.text.tokenizers import Tokenizer


class Ctc(FrameSynchronous):
    """A CTC head: the loss, searches and times that follow from a log-probability for each class in each frame."""

    blank: int
    coefficient = 1.0
    consistency_weight = 0.0

    @abstractmethod
    def log_probabilities(self, encoded: Encoded) -> Tensor:
        """[rows, frames, classes], in float32."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        # An empty transcript counts as one token: its frames must all be blank, which is something to learn.
        tokens = batch.token_lengths.clamp_min(1)
        if self.consistency_weight:
            return {"ctc": tokens, "consistency": tokens}
        return {"ctc": tokens}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        scores = self.log_probabilities(encoded)
        rows = len(batch.rows)
        views = len(scores) // rows
        sums = ctc_sums(scores, encoded.lengths, batch, self.blank, [row.tokens for row in batch.rows] * views)
        predictions = Predictions(scores[:rows], encoded.lengths[:rows])
        terms = {"ctc": Term(sums.view(views, rows).mean(0), self.coefficient, predictions)}
        if self.consistency_weight:  # CR-CTC (Yao et al., 2024): each view is drawn to the other's fixed prediction
            other_view = scores.detach().roll(rows, 0)
            divergences = nn.functional.kl_div(scores, other_view, reduction="none", log_target=True).sum(2)
            by_view = (divergences * encoded.mask(batch)).sum(1).view(views, rows)
            terms["consistency"] = Term(by_view.mean(0), self.consistency_weight)
        return terms

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Each token needs a frame, and two equal tokens need a blank between them."""
        return np.asarray(frames >= np.maximum(tokens + repeats, 1))

    def new_beam(self, options: SearchOptions, length: float = math.inf) -> CtcBeam:
        if options.beam or options.scorers:
            return CtcBeam(self.blank, options)
        return GreedyCtcBeam(self.blank, options)

    def advance(self, beams: Sequence[CtcBeam], encoded: Encoded) -> None:
        for beam, scores in zip(beams, self.scores_by_clip(encoded), strict=True):
            beam.read(without_tokens(scores, beam.banned, self.blank))

    def log_likelihoods(self, encoded: Encoded, batch: Batch, candidates: Groups) -> list[list[float]]:
        clips = zip(self.scores_by_clip(encoded), candidates, strict=True)
        return [[_log_likelihood(scores, tokens, self.blank) for tokens in group] for scores, group in clips]

    def word_times(
        self, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis], tokenizer: Tokenizer
    ) -> list[list[Word]]:
        clips = zip(self.scores_by_clip(encoded), best, self.clocks(encoded, batch), strict=True)
        return [timed_words(scores, each.tokens, self.blank, tokenizer, clock) for scores, each, clock in clips]

    def as_policy(self) -> Policy:
        return CtcPolicy(self)

    def scores_by_clip(self, encoded: Encoded) -> list[Tensor]:
        """[frames, classes] for each row, on the host and without padding."""
        padded = self.log_probabilities(encoded).cpu()
        return [row[:length] for row, length in zip(padded, encoded.lengths.tolist(), strict=True)]


class CtcHead(nn.Linear, Ctc):
    """A linear layer over the encoder's states."""

    def __init__(
        self, width: int, classes: int, blank: int, coefficient: float = 1.0, consistency_weight: float = 0.0
    ) -> None:
        super().__init__(width, classes)
        self.blank = blank
        self.coefficient = coefficient
        self.consistency_weight = consistency_weight
        self.views = 2 if consistency_weight else 1

    @classmethod
    def from_linear(cls, layer: nn.Linear, blank: int) -> Self:
        """A head with the weights of a pretrained layer."""
        with torch.device("meta"):  # draws no random numbers
            head = cls(layer.in_features, layer.out_features, blank)
        head.weight = layer.weight
        head.bias = layer.bias
        return head

    def log_probabilities(self, encoded: Encoded) -> Tensor:
        return self(encoded.states).float().log_softmax(-1)


class CtcPolicy(Policy):
    """A CTC head as a policy. A whole transcript is one action, since CTC gives no probability to a single token."""

    def __init__(self, head: Ctc) -> None:
        self.head = head

    def score(self, encoded: Encoded, batch: Batch, groups: Groups, temperature: float = 1.0) -> ActionScores:
        owners, transcripts = flattened(groups)
        tempered = batch.repeated((self.head.log_probabilities(encoded) / temperature).log_softmax(-1), owners)
        sums = ctc_sums(tempered, encoded.lengths[owners], batch, self.head.blank, transcripts)
        actions = -sums.view(len(groups), -1, 1)
        return ActionScores(actions, torch.ones_like(actions, dtype=torch.bool))

    def sample(self, encoded: Encoded, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        clips = zip(self.head.scores_by_clip(encoded), seeds, strict=True)
        return [sampling.from_ctc(scores, self.head.blank, own_seeds) for scores, own_seeds in clips]

    def likeliest(self, encoded: Encoded, batch: Batch, beam: int) -> Groups:
        found = self.head.search(encoded, batch, SearchOptions(beam))
        return [[hypothesis.tokens for hypothesis in row] for row in found]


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


def _log_likelihood(scores: Tensor, tokens: list[int], blank: int) -> float:
    """The log-probability of the tokens, summed over all of their alignments with [frames, classes]."""
    targets = torch.tensor(tokens, dtype=torch.long)
    loss = nn.functional.ctc_loss(scores, targets, torch.tensor(len(scores)), torch.tensor(len(tokens)), blank, "sum")
    return -loss.item()
