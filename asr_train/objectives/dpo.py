"""Direct preference optimisation (Rafailov et al., 2023), and its IPO variant (Azar et al., 2023)."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError, some
from asr_train.data.corpus import Corpus
from asr_train.data.targets import ClipRules, TextEncoder, count_tokens
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.heads.base import Groups
from asr_train.models.outputs import Term
from asr_train.objectives.config import DpoConfig
from asr_train.objectives.contract import Evaluating, Objective
from asr_train.objectives.policy import PolicyBuilder, PolicyObjective
from asr_train.objectives.reference import Reference

logger = logging.getLogger(__name__)


class Pairs(NamedTuple):
    groups: Groups  # for each row, its transcript and the rejected one
    paired: Tensor  # [rows], on the host: false where no wrong hypothesis was found
    reference: Tensor  # [rows, 2]: their log-probabilities under the reference


class Dpo(PolicyObjective):
    def __init__(
        self, config: DpoConfig, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder
    ) -> None:
        super().__init__(model, head, reference, text_encoder)
        self.config = config

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[Pairs]:
        with evaluating() as forward:
            return [self._pairs(forward, batch) for batch in batches]

    def counts(self, model: Recogniser, batch: Batch, prepared: Pairs) -> dict[str, Tensor]:
        counts = dict.fromkeys(("dpo", "margin", "preferred_share"), prepared.paired)
        counts["paired_share"] = torch.ones(len(batch.rows))
        if self.config.supervised_weight:
            counts["supervised"] = torch.tensor([max(len(chosen), 1) for chosen, _ in prepared.groups])
        return counts

    def losses(self, model: Recogniser, batch: Batch, prepared: Pairs) -> dict[str, Term]:
        config = self.config
        paired = batch.on_device(prepared.paired)
        scores = self.score(model, batch, prepared.groups).totals
        chosen, rejected = (scores - prepared.reference).unbind(1)
        gap = chosen - rejected
        smoothing = config.label_smoothing
        if config.ipo:
            loss = (gap - 1 / (2 * config.beta)).square()
        else:
            loss = -(1 - smoothing) * F.logsigmoid(config.beta * gap) - smoothing * F.logsigmoid(-config.beta * gap)
        return {
            "dpo": Term(loss * paired),
            "supervised": Term(-scores[:, 0], config.supervised_weight),
            "margin": Term(config.beta * gap * paired, None),
            "preferred_share": Term((scores[:, 0] > scores[:, 1]) & paired, None),
            "paired_share": Term(paired, None),
        }

    def _pairs(self, forward: Forward, batch: Batch) -> Pairs:
        rejected = [self._given(row) for row in batch.rows]
        if self.config.pairs != "manifest" and (places := [n for n, each in enumerate(rejected) if each is None]):
            found = forward(self._likeliest, batch.select(places))
            for place, hypotheses in zip(places, found, strict=True):
                right = self.text_encoder.decode(batch.rows[place].tokens)
                wrong = (each for each in hypotheses if self.text_encoder.decode(self.policy.tokens(each)) != right)
                rejected[place] = next(wrong, None)
        chosen = [self.policy.actions(row.tokens) for row in batch.rows]
        groups = [[good, good if bad is None else bad] for good, bad in zip(chosen, rejected, strict=True)]
        reference = self.reference(forward)(partial(self.score, groups=groups), batch).totals
        return Pairs(groups, torch.tensor([each is not None for each in rejected]), reference)

    def _likeliest(self, model: Recogniser, batch: Batch) -> Groups:
        return self.policy.likeliest(model.encode_for_heads(batch), batch, self.config.beam)

    def _given(self, row: Row) -> list[int] | None:
        if self.config.pairs == "model" or row.utterance.rejected is None:
            return None
        return self.policy.actions(self.text_encoder.encode(row.utterance.rejected, row.utterance.language))


class DpoBuilder(PolicyBuilder):
    config: DpoConfig

    def create(
        self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder, corpora: list[Corpus]
    ) -> Objective:
        fastest = max(self.run.data.augment.speeds)
        given = sum(_check_pairs(self.config, corpus, text_encoder, model, fastest) for corpus in corpora)
        logger.info("Rejected transcripts: %d from the data, %d from the model", given, sum(map(len, corpora)) - given)
        return Dpo(self.config, model, head, reference, text_encoder)


def _check_pairs(config: DpoConfig, corpus: Corpus, text_encoder: TextEncoder, rules: ClipRules, fastest: float) -> int:
    """Returns how many rows bring their own rejected transcript. `fastest` is the highest speed of perturbation."""
    faults: dict[str, list[str]] = {}
    given = 0
    for row in () if config.pairs == "model" else corpus.rows.tolist():
        utterance = corpus.index[row]
        fault = None
        if utterance.rejected is None:
            fault = "missing" if config.pairs == "manifest" else None
        else:
            given += 1
            tokens, repeats, unknown = count_tokens(text_encoder, utterance.rejected, utterance.language)
            samples = np.rint(corpus.index.samples[row : row + 1] / fastest).astype(np.int64)
            encode = partial(text_encoder.encode, language=utterance.language)
            if unknown:
                fault = "outside the vocabulary"
            elif encode(utterance.rejected) == encode(utterance.text):
                fault = "the same as the transcript"
            elif not rules.fits(samples, np.array([tokens]), np.array([repeats]))[0]:
                fault = "too long for the model to score"
        if fault:
            faults.setdefault(fault, []).append(utterance.id)
    if faults:
        found = "; ".join(f"{fault} in {len(ids)} ({some(ids, 3)})" for fault, ids in faults.items())
        raise UserError(
            f"In {corpus.name}, `rejected` is {found}. Mend those rows; with objective.pairs=auto, "
            "a row without `rejected` gets one of the model's own wrong hypotheses."
        )
    return given
