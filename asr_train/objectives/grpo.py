"""Group relative policy optimisation (Shao et al., 2024), and its rewards."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.user_code import import_named
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.heads.base import ActionScores, Groups
from asr_train.models.outputs import Term
from asr_train.objectives.config import GrpoConfig
from asr_train.objectives.contract import Evaluating, Objective
from asr_train.objectives.policy import PolicyBuilder, PolicyObjective, Reference
from asr_train.scoring.error_rates import UNITS, Pair
from asr_train.search.sampling import Sampling

_TERMS = ("grpo", "reward", "kl", "length", "clipped_share")
_LARGEST_LOG_RATIO = 20.0  # keeps `exp` finite
_EPSILON = 1e-4  # beside the rewards' deviation, so that a group of equal rewards has advantages of 0

Reward = Callable[[str, str], float]  # of a hypothesis and its reference, both normalised


class Rollout(NamedTuple):
    """One clip's samples. Log-probabilities are by action: under the weights that sampled, and the reference's."""

    samples: list[list[int]]
    rewards: list[float]
    old: list[list[float]]
    reference: list[list[float]]


class Grpo(PolicyObjective):
    def __init__(
        self, config: GrpoConfig, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder
    ) -> None:
        super().__init__(model, head, reference, text_encoder)
        self.config = config
        self.reward = find_reward(config.reward)
        self.repeats = config.updates
        # The last step's samples, by each row's seed. Only a step that repeats its clips has the same seeds.
        self.kept: dict[str, Rollout] = {}

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[list[Rollout]]:
        with evaluating() as forward:
            for batch in batches:
                places = [place for place, row in enumerate(batch.rows) if _key(row) not in self.kept]
                if places:
                    self.kept |= self._roll_out(forward, batch.select(places))
        self.kept = {key: self.kept[key] for batch in batches for key in map(_key, batch.rows)}
        return [[self.kept[_key(row)] for row in batch.rows] for batch in batches]

    def counts(self, model: Recogniser, batch: Batch, prepared: list[Rollout]) -> dict[str, Tensor]:
        return dict.fromkeys(_TERMS, torch.ones(len(batch.rows)))

    def losses(self, model: Recogniser, batch: Batch, prepared: list[Rollout]) -> dict[str, Term]:
        config = self.config
        samples = [rollout.samples for rollout in prepared]
        scores, real = self.score(model, batch, samples, config.temperature)  # [rows, group, actions]
        old = batch.on_device(_padded([rollout.old for rollout in prepared], scores.shape[2]))
        reference = batch.on_device(_padded([rollout.reference for rollout in prepared], scores.shape[2]))

        rewards = torch.tensor([rollout.rewards for rollout in prepared], dtype=torch.float64)  # [rows, group]
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + _EPSILON)
        advantages = batch.on_device(advantages.float())[..., None]
        ratios = (scores - old).clamp_max(_LARGEST_LOG_RATIO).exp()
        plain = ratios * advantages
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip) * advantages
        gaps = (reference - scores).clamp_max(_LARGEST_LOG_RATIO)
        kl = _mean_by_row(gaps.expm1() - gaps, real)
        gain = _mean_by_row(torch.minimum(plain, clipped), real)
        lengths = torch.tensor([fmean(len(self.policy.tokens(each)) for each in group) for group in samples])
        return {
            "grpo": Term(config.kl_weight * kl - gain),
            "reward": Term(batch.on_device(rewards.mean(1)), None),
            "kl": Term(kl, None),
            "length": Term(batch.on_device(lengths), None),
            "clipped_share": Term(_mean_by_row(clipped < plain, real), None),
        }

    def judge(self, pairs: Sequence[Pair]) -> dict[str, float]:
        return {"reward": fmean(self.reward(pair.hypothesis or "", pair.reference) for pair in pairs)}

    def state_dict(self) -> dict[str, Any]:
        if self.repeats > 1:
            return {key: rollout._asdict() for key, rollout in self.kept.items()}
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = {key: Rollout(**rollout) for key, rollout in state.items()}

    def _roll_out(self, forward: Forward, batch: Batch) -> dict[str, Rollout]:
        samples, scores = forward(self._sample, batch)
        score_samples = partial(self.score, groups=samples, temperature=self.config.temperature)
        old = _as_lists(scores)
        reference = _as_lists(self.reference(forward)(score_samples, batch))
        rollouts = {}
        for place, row in enumerate(batch.rows):
            rewards = self._rewards(row, samples[place])
            rollouts[_key(row)] = Rollout(samples[place], rewards, old[place], reference[place])
        return rollouts

    def _rewards(self, row: Row, samples: list[list[int]]) -> list[float]:
        if not row.weight:
            return [0.0] * len(samples)
        language = row.utterance.language
        transcript = self.text_encoder.normaliser(row.utterance.text or "", language)
        hypotheses = [self.text_encoder.decode(self.policy.tokens(each), language) for each in samples]
        return [self.reward(hypothesis, transcript) for hypothesis in hypotheses]

    def _sample(self, model: Recogniser, batch: Batch) -> tuple[Groups, ActionScores]:
        """Draws samples, and scores them under the weights that drew them."""
        config = self.config
        encoded = model.encode_batch(batch)
        seeds = np.array([[derive_seed(row.seed, "sample", n) for n in range(config.group)] for row in batch.rows])
        samples = self.policy.sample(encoded, batch, Sampling(config.temperature, config.top_p), seeds)
        return samples, self.policy.score(encoded, batch, samples, config.temperature)


class GrpoBuilder(PolicyBuilder):
    config: GrpoConfig

    def create(
        self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder, corpora: list[Corpus]
    ) -> Objective:
        return Grpo(self.config, model, head, reference, text_encoder)


def find_reward(name: str) -> Reward:
    if name in UNITS:
        return partial(negative_error_rate, name)
    function = import_named(name, "objective.reward")
    if not callable(function):
        raise UserError(f"objective.reward={name}: that module has no such function.")

    def checked(hypothesis: str, reference: str) -> float:
        call = f"objective.reward: {name}({hypothesis!r}, {reference!r})"
        try:
            value = function(hypothesis, reference)
        except Exception as error:
            raise UserError(f"{call} raised {error!r}. It must return a number for any two texts.") from error
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(f"{call} gave {value!r}. It must return a finite number.")
        return float(value)

    checked("", "a")  # a wrong signature, or a failure on silence, shows before training
    return checked


def negative_error_rate(rate: str, hypothesis: str, reference: str) -> float:
    """The negative of an error rate, as a fraction. Against an empty reference, each insertion counts as 1."""
    units = UNITS[rate](reference)
    return -Levenshtein.distance(units, UNITS[rate](hypothesis)) / max(len(units), 1)


def _key(row: Row) -> str:
    return f"{row.seed:x}"


def _as_lists(scores: ActionScores) -> list[list[list[float]]]:
    rows = zip(scores.actions.tolist(), scores.real.sum(2).tolist(), strict=True)
    return [[each[:length] for each, length in zip(*row, strict=True)] for row in rows]


def _padded(groups: list[list[list[float]]], actions: int) -> Tensor:
    return torch.tensor([[each + [0.0] * (actions - len(each)) for each in group] for group in groups])


def _mean_by_row(values: Tensor, real: Tensor) -> Tensor:
    """The mean over each sample's actions, and then over the group: [rows, group, actions] -> [rows]."""
    return ((values * real).sum(2) / real.sum(2)).mean(1)
