"""Group relative policy optimisation (Shao et al., 2024)."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.core.batch import Batch, Row
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.heads.base import ActionScores, Groups
from asr_train.models.outputs import Term
from asr_train.objectives.config import GrpoConfig
from asr_train.objectives.contract import Evaluating, Objective
from asr_train.objectives.policy import PolicyBuilder, PolicyObjective
from asr_train.objectives.reference import Reference
from asr_train.objectives.rewards import find_reward
from asr_train.scoring.error_rates import Pair
from asr_train.search.sampling import Sampling

_MEASURES = ("reward", "kl", "length", "clipped_share")
_LARGEST_LOG_RATIO = 20.0  # keeps `exp` finite
_EPSILON = 1e-4  # beside the rewards' deviation, so that a group of equal rewards has advantages of 0


class Group(NamedTuple):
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
        self.kept: dict[str, Group] = {}

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[list[Group]]:
        with evaluating() as forward:
            for batch in batches:
                places = [place for place, row in enumerate(batch.rows) if _key(row) not in self.kept]
                if places:
                    self.kept |= self._roll_out(forward, batch.select(places))
        self.kept = {key: self.kept[key] for batch in batches for key in map(_key, batch.rows)}
        return [[self.kept[_key(row)] for row in batch.rows] for batch in batches]

    def counts(self, model: Recogniser, batch: Batch, prepared: list[Group]) -> dict[str, Tensor]:
        return dict.fromkeys(("grpo", *_MEASURES), torch.ones(len(batch.rows)))

    def losses(self, model: Recogniser, batch: Batch, prepared: list[Group]) -> dict[str, Term]:
        config = self.config
        samples = [group.samples for group in prepared]
        scores, real = self.score(model, batch, samples, config.temperature)

        def padded(groups: list[list[list[float]]]) -> Tensor:
            return batch.on_device(
                torch.tensor([[each + [0.0] * (scores.shape[2] - len(each)) for each in group] for group in groups])
            )

        def mean(values: Tensor) -> Tensor:
            """Over each sample's actions, then over the group."""
            return ((values * real).sum(2) / real.sum(2)).mean(1)

        rewards = torch.tensor([group.rewards for group in prepared], dtype=torch.float64)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + _EPSILON)
        advantages = batch.on_device(advantages.float())[..., None]
        ratios = (scores - padded([group.old for group in prepared])).clamp_max(_LARGEST_LOG_RATIO).exp()
        plain = ratios * advantages
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip) * advantages
        gaps = (padded([group.reference for group in prepared]) - scores).clamp_max(_LARGEST_LOG_RATIO)
        kl = mean(gaps.expm1() - gaps)
        lengths = torch.tensor([fmean(len(self.policy.tokens(each)) for each in group) for group in samples])
        measures = batch.on_device(rewards.mean(1)), kl, batch.on_device(lengths), mean(clipped < plain)
        return {"grpo": Term(config.kl_weight * kl - mean(torch.minimum(plain, clipped)))} | {
            name: Term(values, None) for name, values in zip(_MEASURES, measures, strict=True)
        }

    def judge(self, pairs: Sequence[Pair]) -> dict[str, float]:
        return {"reward": fmean(self.reward(pair.hypothesis or "", pair.reference) for pair in pairs)}

    def state_dict(self) -> dict[str, Any]:
        if self.repeats > 1:
            return {key: group._asdict() for key, group in self.kept.items()}
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = {key: Group(**group) for key, group in state.items()}

    def _roll_out(self, forward: Forward, batch: Batch) -> dict[str, Group]:
        config = self.config
        policy = self.policy
        text_encoder = self.text_encoder
        samples, scores = forward(self._sample, batch)
        by_reference = self.reference(forward)(
            partial(self.score, groups=samples, temperature=config.temperature), batch
        )
        old = _as_lists(scores)
        reference = _as_lists(by_reference)
        groups = {}
        for place, row in enumerate(batch.rows):
            language = row.utterance.language
            said = text_encoder.normaliser(row.utterance.text or "", language)
            rewards = [
                self.reward(text_encoder.decode(policy.tokens(each), language), said) if row.weight else 0.0
                for each in samples[place]
            ]
            groups[_key(row)] = Group(samples[place], rewards, old[place], reference[place])
        return groups

    def _sample(self, model: Recogniser, batch: Batch) -> tuple[Groups, ActionScores]:
        """With their log-probabilities under the weights that drew them."""
        config = self.config
        encoded = model.encode_for_heads(batch)
        seeds = np.array([[derive_seed(row.seed, "sample", n) for n in range(config.group)] for row in batch.rows])
        samples = self.policy.sample(encoded, batch, Sampling(config.temperature, config.top_p), seeds)
        return samples, self.policy.score(encoded, batch, samples, config.temperature)


class GrpoBuilder(PolicyBuilder):
    config: GrpoConfig

    def create(
        self, model: Recogniser, head: str, reference: Reference, text_encoder: TextEncoder, corpora: list[Corpus]
    ) -> Objective:
        return Grpo(self.config, model, head, reference, text_encoder)


def _key(row: Row) -> str:
    return f"{row.seed:x}"


def _as_lists(scores: ActionScores) -> list[list[list[float]]]:
    rows = zip(scores.actions.tolist(), scores.real.sum(2).tolist(), strict=True)
    return [[each[:length] for each, length in zip(*row, strict=True)] for row in rows]
