"""What DPO and GRPO share: the head that they train, their reference, and the supervised term."""

import logging
from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from asr_train.checkpoint.start import StartingPoint
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.engine.frozen import freeze
from asr_train.inference.methods import heads_used, method_for
from asr_train.models.contract import Recogniser
from asr_train.models.heads.base import ActionScores, Groups, Policy
from asr_train.models.outputs import Term
from asr_train.objectives.builder import ObjectiveBuilder
from asr_train.objectives.config import PolicyConfig
from asr_train.objectives.contract import LossTerm, Objective
from asr_train.objectives.starting_weights import Reference, starting_reference
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# The term in which an objective that scores the given transcripts leaves their negative log-probabilities.
TRANSCRIPT_LOSS = "transcript"
_REFERENCE = "objective.reference"


def policies(model: Recogniser) -> dict[str, Policy]:
    """The model's heads that can score transcripts, by name."""
    found = {name: head.as_policy() for name, head in model.named_heads().items()}
    return {name: policy for name, policy in found.items() if policy}


class PolicyObjective(Objective):
    # Transcripts are scored without dropout: a ratio of probabilities must show what was learnt, not what was dropped.
    training_mode = False

    def __init__(self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder) -> None:
        self.head = head
        self.policy = policies(model)[head]
        self.reference = reference
        self.text_encoder = text_encoder

    def score(self, model: Recogniser, batch: Batch, groups: Groups, temperature: float = 1.0) -> ActionScores:
        """Scores each row's transcripts. `model` is the trained model or the reference."""
        return policies(model)[self.head].score(model.encode_batch(batch), batch, groups, temperature)


class SupervisedTerm(LossTerm):
    """The negative log-probability of the given transcripts under one head, for each token."""

    def __init__(self, policy: Policy, weight: float) -> None:
        self.policy = policy
        self.weight = weight

    def counts(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Tensor]:
        return {"supervised": torch.tensor([max(len(self.policy.actions(row.tokens)), 1) for row in batch.rows])}

    def losses(self, model: Recogniser, batch: Batch, prepared: None, earlier: Mapping[str, Term]) -> dict[str, Term]:
        if TRANSCRIPT_LOSS in earlier:
            return {"supervised": Term(earlier[TRANSCRIPT_LOSS].sums, self.weight)}
        groups = [[self.policy.actions(row.tokens)] for row in batch.rows]
        scores = self.policy.score(model.encode_batch(batch), batch, groups).totals  # [rows, 1]
        return {"supervised": Term(-scores[:, 0], self.weight)}


class PolicyBuilder(ObjectiveBuilder):
    config: PolicyConfig

    @abstractmethod
    def create(
        self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder, corpora: list[Corpus]
    ) -> Objective: ...

    def needs_unchanged(self, tokenizer: Tokenizer) -> bool:
        return bool(self.config.reference)

    def build(self, model: Recogniser, start: StartingPoint, corpora: list[Corpus]) -> Objective:
        head = self._choose_head(model)
        self._freeze_other_heads(model, head)
        if not (self.run.loads_weights or model.pretrained):
            logger.warning(
                "%s improves a trained model, but this one starts from random weights. See init_from.path.",
                self.config.name,
            )
        if self.config.reference:
            reference = self._named_reference(self.config.reference, model, head)
        else:
            reference = self._starting_weights(model, start)
        return self.create(model, head, reference, TextEncoder.of(self.run.text, model), corpora)

    def _choose_head(self, model: Recogniser) -> str:
        """The head to train, which by default is the one that the run decodes with."""
        head = self.config.head
        able = list(policies(model))
        name = type(model).__name__
        if not able and "transducer" in model.named_heads():
            raise UserError("DPO and GRPO cannot train a transducer. Choose another objective.")
        if not able:
            raise UserError(
                f"DPO and GRPO must score transcripts, and {name} cannot: it has no head that does, and neither "
                "`ctc_scores` nor `token_logits` with `start_sampling`. Add one of those, or choose another objective."
            )
        if head == "auto":
            decoding = [each for each in heads_used(self.run.decoding.method, model.named_heads()) if each in able]
            return (decoding or able)[0]
        if head not in able:
            raise UserError(
                f"objective.head={head}, but this {name} has no such head. Choose from: auto, {', '.join(able)}."
            )
        return head

    def _freeze_other_heads(self, model: Recogniser, head: str) -> None:
        idle = [prefix for other in model.named_heads() if other != head for prefix in model.head_weights(other)]
        for name, weight in model.weights().items():
            if has_prefix(name, idle):
                weight.requires_grad_(False)
        summary = f"Objective {self.config.name}: through the {head} head, without dropout or SpecAugment"
        if idle:
            summary += f"; {', '.join(idle)} is frozen (objective.head chooses)"
        logger.info("%s", summary)
        method = self.run.decoding.method
        decoding = heads_used(method, model.named_heads())
        if idle and head not in decoding:
            logger.warning(
                "decoding.method=%s uses the %s head, which gets worse as the encoder changes without it. "
                "Set decoding.method=%s.",
                method,
                decoding[0],
                method_for(head),
            )

    def _named_reference(self, name: str, model: Recogniser, head: str) -> Reference:
        other = self.open_other_model(name, _REFERENCE, self.run.language).model
        if other.tokenizer.fingerprint != model.tokenizer.fingerprint:
            raise UserError(f"{_REFERENCE}: {name} has another tokenizer than the model. Choose one with the same.")
        if head not in policies(other):
            raise UserError(f"{_REFERENCE}: {name} has no {head} head to score with. Choose another.")
        forward = freeze(other, self.run.setup, self.run.ranks)
        return lambda _: forward

    def _starting_weights(self, model: Recogniser, start: StartingPoint) -> Reference:
        try:
            weights = start.weights(self.recorded_hash(_REFERENCE))
        except UserError as error:
            raise UserError(f"The reference is the starting weights. {error}") from error
        self.fingerprint[_REFERENCE] = {"weights": start.hash}
        return starting_reference(model, weights, self.run)
