"""What DPO and GRPO share: the head that they train, and their reference."""

import logging
from abc import abstractmethod

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.engine.frozen import freeze
from asr_train.engine.memory import shards_inference
from asr_train.inference.methods import METHODS
from asr_train.models.contract import Recogniser
from asr_train.models.heads.base import ActionScores, Groups, Policy
from asr_train.models.store.weights import weight_values
from asr_train.objectives.builder import ObjectiveBuilder, Start
from asr_train.objectives.config import PolicyConfig
from asr_train.objectives.contract import Objective
from asr_train.objectives.reference import Reference, StartingWeights
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


def policies(model: Recogniser) -> dict[str, Policy]:
    """By head."""
    return {name: policy for name, head in model.named_heads().items() if (policy := head.as_policy())}


class PolicyObjective(Objective):
    # Transcripts are scored without dropout: a ratio of probabilities must show what was learnt, not what was dropped.
    training_mode = False

    def __init__(self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder) -> None:
        self.head = head
        self.policy = policies(model)[head]
        self.reference = reference
        self.text_encoder = text_encoder

    def score(self, model: Recogniser, batch: Batch, groups: Groups, temperature: float = 1.0) -> ActionScores:
        """`model` is the trained model or the reference."""
        return policies(model)[self.head].score(model.encode_for_heads(batch), batch, groups, temperature)


class PolicyBuilder(ObjectiveBuilder):
    config: PolicyConfig

    @abstractmethod
    def create(
        self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder, corpora: list[Corpus]
    ) -> Objective: ...

    def needs_unchanged(self, tokenizer: Tokenizer) -> bool:
        return bool(self.config.reference)

    def build(self, model: Recogniser, start: Start, corpora: list[Corpus]) -> Objective:
        name = self.config.name
        head = self._choose_head(model)
        idle = [prefix for other in model.named_heads() if other != head for prefix in model.head_weights(other)]
        for key, weight in model.weights().items():
            if has_prefix(key, idle):
                weight.requires_grad_(False)
        frozen = f"; {', '.join(idle)} is frozen (objective.head chooses)" if idle else ""
        logger.info("Objective %s: through the %s head, without dropout or SpecAugment%s", name, head, frozen)
        method = self.run.decoding.method
        if idle and head not in (decoding := METHODS[method].heads or tuple(model.named_heads())[:1]):
            logger.warning(
                "decoding.method=%s uses the %s head, which gets worse as the encoder changes without it. "
                "Set decoding.method=%s.",
                method,
                decoding[0],
                "ctc_greedy" if head == "ctc" else "attention_beam",
            )
        if not (self.run.loads_weights or model.pretrained):
            logger.warning(
                "%s improves a trained model, but this one starts from random weights. See init_from.path.", name
            )
        named = self.config.reference
        reference, weights = self._named_reference(model, head) if named else self._as_started(model, start)
        self.fingerprint = {"objective.reference": {"weights": weights}}
        return self.create(model, head, reference, TextEncoder.of(self.run.text, model), corpora)

    def _choose_head(self, model: Recogniser) -> str:
        """By default the head that the run decodes with."""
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
            return next(each for each in (*METHODS[self.run.decoding.method].heads, *able) if each in able)
        if head not in able:
            raise UserError(
                f"objective.head={head}, but this {name} has no such head. Choose from: auto, {', '.join(able)}."
            )
        return head

    def _named_reference(self, model: Recogniser, head: str) -> tuple[Reference, str]:
        name = str(self.config.reference)
        other, _, _, weights = self.open_other_model(name, "objective.reference", self.run.language)
        if other.tokenizer.fingerprint != model.tokenizer.fingerprint:
            raise UserError(
                f"objective.reference: {name} has another tokenizer than the model. Choose one with the same."
            )
        if head not in policies(other):
            raise UserError(f"objective.reference: {name} has no {head} head to score with. Choose another.")
        forward = freeze(other, self.run.setup, self.run.ranks)
        return lambda _: forward, weights

    def _as_started(self, model: Recogniser, start: Start) -> tuple[Reference, str]:
        try:
            weights, known_by = start(
                lambda found, place: (weight_values(found), self.require_recorded("objective.reference", found, place))
            )
        except UserError as error:
            cause = f"The reference is the starting weights, which checkpoints do not hold: {error}"
            raise UserError(cause) from error
        ranks = self.run.ranks
        size = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        sharded = shards_inference(self.run.setup.config.shard_inference, size, ranks)
        return StartingWeights(model, weights, ranks if sharded else None), known_by
