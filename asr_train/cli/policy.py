"""Sets up DPO and GRPO: the head that they train, and their reference."""

import logging
from collections.abc import Callable
from typing import Any

from asr_train.cli.teacher import open_other_model
from asr_train.config import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.engine.base import EngineSetup
from asr_train.engine.frozen import freeze
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.models.weights import weights_hash
from asr_train.objectives.config import DpoConfig
from asr_train.objectives.contract import Objective
from asr_train.objectives.dpo import Dpo, check_pairs
from asr_train.objectives.grpo import Grpo
from asr_train.objectives.policy import Policy, choose_policy
from asr_train.objectives.reference import Reference, StartingWeights

logger = logging.getLogger(__name__)


def policy_objective(
    run: RunConfig,
    setup: EngineSetup,
    ranks: Ranks,
    model: Recogniser,
    start: Callable[[], Recogniser],
    train: list[Corpus],
) -> tuple[Objective, dict[str, Any]]:
    """With the reference's fingerprint. `start` gives the model as it was before the first step."""
    config, encoder = run.objective, TextEncoder(run.text, model.tokenizer)
    policy = choose_policy(model, config.head, run.decoding.method == "attention_beam")
    idle = model.head_weights("decoder" if policy.head == "ctc" else "ctc")
    for name, weight in model.weights().items():
        if has_prefix(name, idle):
            weight.requires_grad_(False)
    frozen = f"; {', '.join(idle)} is frozen (objective.head chooses)" if idle else ""
    logger.info("Objective %s: through the %s head, without dropout or SpecAugment%s", config.name, policy.head, frozen)
    if not (run.init_from.path or model.pretrained):
        logger.warning(
            "%s improves a trained model, but this one starts from random weights. See init_from.path.", config.name
        )
    reference, weights = _named(run, setup, ranks, model, policy) if config.reference else _as_started(model, start)
    fingerprint = {"objective.reference": {"weights": weights}}
    if not isinstance(config, DpoConfig):
        return Grpo(config, policy, reference, encoder), fingerprint
    given = sum(check_pairs(config, corpus, encoder, model, max(run.data.augment.speeds)) for corpus in train)
    logger.info("Rejected transcripts: %d from the data, %d from the model", given, sum(map(len, train)) - given)
    return Dpo(config, policy, reference, encoder), fingerprint


def _as_started(model: Recogniser, start: Callable[[], Recogniser]) -> tuple[Reference, str]:
    try:
        weights = start().weights()
    except UserError as error:
        raise UserError(f"The reference is the starting weights, which checkpoints do not hold: {error}") from error
    return StartingWeights(model, weights), weights_hash(weights)


def _named(
    run: RunConfig, setup: EngineSetup, ranks: Ranks, model: Recogniser, policy: Policy
) -> tuple[Reference, str]:
    name, language = run.objective.reference, getattr(run.model, "language", None)
    other, _, _ = open_other_model(name, "objective.reference", run.objective.trust_code, language)
    if other.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(f"objective.reference: {name} has another tokenizer than the model. Choose one with the same.")
    try:
        choose_policy(other, policy.head)
    except UserError as error:
        raise UserError(
            f"objective.reference: {name} has no {policy.head} head to score with. Choose another."
        ) from error
    weights, forward = weights_hash(other.weights()), freeze(other, setup, ranks.device)
    return lambda _: forward, weights
