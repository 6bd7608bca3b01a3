"""A model as a distribution over transcripts, which is how DPO and GRPO see it.

A transcript is a list of actions. A decoder's are its tokens, with the end token unless it was cut short. CTC has no
probability for a single token, so its whole sequence is one action.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.decoding import ctc
from asr_train.decoding.generation import beam_search
from asr_train.decoding.sampling import Sampling
from asr_train.models.contract import CtcModel, Generation, Recogniser, TokenModel, ctc_sums

Groups = list[list[list[int]]]  # for each row of a batch, equally many transcripts

# So that a decoder which loops is cut short, it may write twice the row's own tokens and this many more.
SPARE_TOKENS = 16


class Scores(NamedTuple):
    actions: Tensor  # [rows, group, actions]: log-probabilities, padded with 0
    real: Tensor  # [rows, group, actions]

    @property
    def totals(self) -> Tensor:
        return self.actions.sum(2)


class CtcPolicy:
    head = "ctc"

    def whole(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens)

    def plain(self, transcript: list[int]) -> list[int]:
        return transcript

    def score(self, model: Any, batch: Batch, groups: Groups, temperature: float = 1.0) -> Scores:
        scores, frames = model.ctc_scores(batch)
        owners, transcripts = _flat(groups)
        tempered = batch.repeated((scores / temperature).log_softmax(-1), owners)
        actions = -ctc_sums(tempered, frames[owners], batch, model.blank, transcripts).view(len(groups), -1, 1)
        return Scores(actions, torch.ones_like(actions, dtype=torch.bool))

    def sample(self, model: Any, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        clips = ctc.scores_by_clip(model, batch)
        return [sampling.from_ctc(clip, model.blank, own) for clip, own in zip(clips, seeds, strict=True)]

    def likeliest(self, model: Any, batch: Batch, beam: int) -> list[list[list[int]]]:
        clips = ctc.scores_by_clip(model, batch)
        return [[each.tokens for each in ctc.prefix_beam(clip, model.blank, beam)] for clip in clips]


class DecoderPolicy:
    head = "decoder"

    def __init__(self, end: int) -> None:
        self.end = end

    def whole(self, tokens: Sequence[int]) -> list[int]:
        return [*tokens, self.end]

    def plain(self, transcript: list[int]) -> list[int]:
        return transcript[:-1] if transcript[-1] == self.end else transcript

    def score(self, model: Any, batch: Batch, groups: Groups, temperature: float = 1.0) -> Scores:
        owners, transcripts = _flat(groups)
        logits, targets = model.token_logits(batch, transcripts, owners), batch.padded(transcripts, -100)
        losses = F.cross_entropy(logits.flatten(0, 1).float() / temperature, targets.flatten(), reduction="none")
        shape = len(groups), -1, targets.shape[1]
        return Scores(-losses.view(shape), (targets >= 0).view(shape))

    def sample(self, model: Any, batch: Batch, sampling: Sampling, seeds: np.ndarray) -> Groups:
        samples, size = sampling.from_decoder(_start(model, batch), seeds), seeds.shape[1]
        return [samples[first : first + size] for first in range(0, len(samples), size)]

    def likeliest(self, model: Any, batch: Batch, beam: int) -> list[list[list[int]]]:
        generation = _start(model, batch)
        return [
            [self.whole(each.tokens)[:limit] for each in found]
            for found, limit in zip(beam_search(generation, beam), generation.limits, strict=True)
        ]


Policy = CtcPolicy | DecoderPolicy


def choose_policy(model: Recogniser, head: str, decodes_with_decoder: bool = False) -> Policy:
    """By default the head that the run decodes with."""
    policies: dict[str, Policy] = {"ctc": CtcPolicy()} if isinstance(model, CtcModel) else {}
    if model.generates and isinstance(model, TokenModel):
        policies["decoder"] = DecoderPolicy(model.end)
    name = type(model).__name__
    if not policies:
        raise UserError(
            f"DPO and GRPO must score transcripts, and {name} cannot: it has neither `ctc_scores` nor `token_logits` "
            "with `start_sampling`. Add one of those, or choose another objective."
        )
    if head == "auto":
        head = "decoder" if "decoder" in policies and (decodes_with_decoder or "ctc" not in policies) else "ctc"
    if head not in policies:
        raise UserError(f"objective.head={head}, but this {name} has no such head. Set objective.head=auto.")
    return policies[head]


def _flat(groups: Groups) -> tuple[list[int], list[list[int]]]:
    return [row for row, group in enumerate(groups) for _ in group], [each for group in groups for each in group]


def _start(model: Any, batch: Batch) -> Generation:
    generation: Generation = model.start_sampling(batch)
    wanted = (2 * batch.token_lengths + SPARE_TOKENS).tolist()
    return generation._replace(limits=list(map(min, generation.limits, wanted)))
