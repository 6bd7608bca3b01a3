"""Direct preference optimisation (Rafailov et al., 2023), and its IPO variant (Azar et al., 2023)."""

import logging
from collections import defaultdict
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
from asr_train.objectives.contract import Evaluating, Objective, WithTerm
from asr_train.objectives.policy import (
    TRANSCRIPT_LOSS,
    PolicyBuilder,
    PolicyObjective,
    Reference,
    SupervisedTerm,
    policies,
)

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
        return counts

    def losses(self, model: Recogniser, batch: Batch, prepared: Pairs) -> dict[str, Term]:
        config = self.config
        paired = batch.on_device(prepared.paired)
        scores = self.score(model, batch, prepared.groups).totals  # [rows, 2]
        chosen, rejected = (scores - prepared.reference).unbind(1)
        gap = chosen - rejected
        smoothing = config.label_smoothing
        if config.ipo:
            loss = (gap - 1 / (2 * config.beta)).square()
        else:
            loss = -(1 - smoothing) * F.logsigmoid(config.beta * gap) - smoothing * F.logsigmoid(-config.beta * gap)
        return {
            "dpo": Term(loss * paired),
            TRANSCRIPT_LOSS: Term(-scores[:, 0], None),
            "margin": Term(config.beta * gap * paired, None),
            "preferred_share": Term((scores[:, 0] > scores[:, 1]) & paired, None),
            "paired_share": Term(paired, None),
        }

    def _pairs(self, forward: Forward, batch: Batch) -> Pairs:
        rejected = [self._given(row) for row in batch.rows]
        lacking = [place for place, each in enumerate(rejected) if each is None]
        if lacking and self.config.pairs != "manifest":
            found = forward(self._likeliest, batch.select(lacking))
            for place, hypotheses in zip(lacking, found, strict=True):
                rejected[place] = self._first_wrong(hypotheses, batch.rows[place])
        chosen = [self.policy.actions(row.tokens) for row in batch.rows]
        groups = [[good, good if bad is None else bad] for good, bad in zip(chosen, rejected, strict=True)]
        reference = self.reference(forward)(partial(self.score, groups=groups), batch).totals
        return Pairs(groups, torch.tensor([each is not None for each in rejected]), reference)

    def _likeliest(self, model: Recogniser, batch: Batch) -> Groups:
        return self.policy.likeliest(model.encode_batch(batch), batch, self.config.beam)

    def _first_wrong(self, hypotheses: list[list[int]], row: Row) -> list[int] | None:
        transcript = self.text_encoder.decode(row.tokens)
        for actions in hypotheses:
            if self.text_encoder.decode(self.policy.tokens(actions)) != transcript:
                return actions
        return None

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
        objective = Dpo(self.config, model, head, reference, text_encoder)
        if self.config.supervised_weight:
            return WithTerm(objective, SupervisedTerm(policies(model)[head], self.config.supervised_weight))
        return objective


def _check_pairs(config: DpoConfig, corpus: Corpus, text_encoder: TextEncoder, rules: ClipRules, fastest: float) -> int:
    """Checks the rejected transcripts, and returns how many rows have one. `fastest` is the highest speed."""
    if config.pairs == "model":
        return 0
    faults: dict[str, list[str]] = defaultdict(list)
    given = 0
    for row in corpus.rows.tolist():
        utterance = corpus.index[row]
        if utterance.rejected is None:
            if config.pairs == "manifest":
                faults["missing"].append(utterance.id)
            continue
        given += 1
        tokens, repeats, unknown = count_tokens(text_encoder, utterance.rejected, utterance.language)
        samples = np.rint(corpus.index.samples[row : row + 1] / fastest).astype(np.int64)
        encode = partial(text_encoder.encode, language=utterance.language)
        if unknown:
            faults["outside the vocabulary"].append(utterance.id)
        elif encode(utterance.rejected) == encode(utterance.text):
            faults["the same as the transcript"].append(utterance.id)
        elif not rules.fits(samples, np.array([tokens]), np.array([repeats]))[0]:
            faults["too long for the model to score"].append(utterance.id)
    if faults:
        found = "; ".join(f"{fault} in {len(ids)} ({some(ids, 3)})" for fault, ids in faults.items())
        raise UserError(
            f"In {corpus.name}, `rejected` is {found}. Mend those rows; with objective.pairs=auto, "
            "a row without `rejected` gets one of the model's own wrong hypotheses."
        )
    return given
