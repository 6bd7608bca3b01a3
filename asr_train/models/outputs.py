"""What encoders and heads compute."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_train.core.batch import Batch, length_mask


class Predictions(NamedTuple):
    """The logits that a term was computed from. Distillation compares them with a teacher's."""

    logits: Tensor  # [rows, frames or tokens, classes]
    lengths: Tensor  # [rows], on the host: how many of those are real

    def divergences(self, other: "Predictions", temperature: float = 1.0) -> Tensor:
        """[rows, places]: KL(these ‖ other)."""
        own, others = ((each.logits.float() / temperature).log_softmax(-1) for each in (self, other))
        return F.kl_div(others, own, reduction="none", log_target=True).sum(-1)

    def real_sums(self, values: Tensor, batch: Batch) -> Tensor:
        """[rows, places] -> [rows]: the sums over the real places."""
        return values.where(length_mask(batch.on_device(self.lengths), values.shape[1]), 0).sum(1)


class Term(NamedTuple):
    """One part of the loss. The step divides the sum over all ranks by the term's count over all ranks."""

    sums: Tensor  # [rows], float32: never a mean
    coefficient: float | None = 1.0  # None: a measure, which is logged under its name and is no part of the loss
    predictions: Predictions | None = None


class Encoded(NamedTuple):
    """An encoder's output for a batch."""

    states: Tensor  # [rows, frames, width]
    lengths: Tensor  # [rows], on the host: how many frames are real
    terms: Mapping[str, Term] = MappingProxyType({})  # the encoder's own losses, such as one that balances experts
    prompts: Sequence[Any] = ()  # for each row, whatever else a head must be told of it

    def mask(self, batch: Batch) -> Tensor:
        """[rows, frames], on the device: true at real frames."""
        return length_mask(batch.on_device(self.lengths), self.states.shape[1])

    def select(self, places: Sequence[int]) -> "Encoded":
        """The encoding of these rows."""
        lengths = self.lengths[list(places)]
        prompts = [self.prompts[place] for place in places if self.prompts]
        terms = {name: Term(term.sums[list(places)], term.coefficient) for name, term in self.terms.items()}
        return Encoded(self.states[list(places)], lengths, terms, prompts)

    def first_rows(self, count: int) -> "Encoded":
        if count == len(self.lengths):
            return self
        terms = {name: Term(term.sums[:count], term.coefficient) for name, term in self.terms.items()}
        return Encoded(self.states[:count], self.lengths[:count], terms, self.prompts[:count])


def stacked(clips: Sequence[Encoded]) -> Encoded:
    """One batch of the encodings of single clips."""
    states = pad_sequence([clip.states[0, : int(clip.lengths)] for clip in clips], batch_first=True)
    prompts = [prompt for clip in clips for prompt in clip.prompts]
    return Encoded(states, torch.cat([clip.lengths for clip in clips]), prompts=prompts)
