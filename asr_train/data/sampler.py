"""Joins plan and deal: what one rank loads for each training step, and for a pass over a test set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np

from asr_train.core.batch import Row
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.deal import batches_by_cost, deal
from asr_train.data.loader import Hand, Work
from asr_train.data.plan import PlanSettings, Pool, mixing_shares, plan_epoch, quotas
from asr_train.data.targets import ClipRules, TextEncoder, misfit


@dataclass
class Position:
    step: int = 0  # steps done in the run
    epoch: int = 0
    step_in_epoch: int = 0

    def advance(self, ends_epoch: bool) -> None:
        self.step += 1
        self.epoch += ends_epoch
        self.step_in_epoch = 0 if ends_epoch else self.step_in_epoch + 1


@dataclass(frozen=True)
class Split:
    rank: int = 0
    processes: int = 1
    accumulation: int = 1


class Sampler:
    def __init__(
        self,
        corpora: Sequence[Corpus],
        config: DataConfig,
        seed: int,
        encoder: TextEncoder,
        rules: ClipRules,
        repeats: int = 1,
    ) -> None:
        """`repeats`: how many steps in a row get the same clips."""
        self.corpora, self.encoder, self.rules = corpora, encoder, rules
        self.settings = PlanSettings(
            seed, config.step_seconds, config.augment.speeds, config.sort_pool, config.shard_window, repeats
        )
        seconds = [corpus.seconds for corpus in corpora]
        self.shares = mixing_shares(seconds, [corpus.weight for corpus in corpora], config.temperature)
        self.quotas = quotas([len(corpus) for corpus in corpora], seconds, self.shares)
        self.targets = [encoder.targets(corpus.index) for corpus in corpora]
        pools = [
            Pool(corpus.rows.astype(np.int32), corpus.index.samples, corpus.index.columns["shard"], quota)
            for corpus, quota in zip(corpora, self.quotas, strict=True)
        ]
        settings = self.settings
        self.plan = lru_cache(maxsize=1)(lambda epoch: plan_epoch(pools, settings, epoch))

    def steps_in(self, epochs: int) -> int:
        """Epochs differ by a few steps. Past a million draws the rest is estimated, the same way in every resume."""
        counted = min(epochs, max(1, 1_000_000 // sum(self.quotas)), 1000)
        return sum(len(self.plan(epoch)) for epoch in range(counted)) * epochs // counted

    def requests(self, start: Position, split: Split) -> Iterator[Work]:
        """Endless. Nothing before `start` is read."""
        steps = count(start.step + 1)
        for epoch in count(start.epoch):
            for number in range(start.step_in_epoch if epoch == start.epoch else 0, len(self.plan(epoch))):
                yield self.request(epoch, number, next(steps), split)

    def request(self, epoch: int, number: int, step: int, split: Split) -> Work:
        plan = self.plan(epoch)
        draws, seeds = plan.step(number)
        samples = draws["samples"].astype(np.int64)
        dealt = deal(self.rules.cost(samples), split.processes * split.accumulation)
        hands, skipped = [], []
        for hand in range(split.rank, len(dealt), split.processes):
            clips = []
            for (corpus, speed_number, row, length), seed in zip(
                draws[dealt[hand]].tolist(), seeds[dealt[hand]].tolist(), strict=True
            ):
                utterance, speed = self.corpora[corpus].index[row], self.settings.speeds[speed_number]
                target = self.targets[corpus][row : row + 1]
                if self.rules.fits(np.array([length]), target["tokens"], target["repeats"])[0]:
                    clips.append(
                        (Row(utterance, length, self.encoder.encode(utterance.text), 1.0, seed, corpus), speed)
                    )
                else:
                    skipped.append(misfit(utterance.id, target["tokens"][0], length, speed))
            hands.append(Hand(clips, derive_seed(self.settings.seed, "micro-batch", step, hand)))
        return Work(hands, skipped, step=step, ends_epoch=number + 1 == len(plan))

    def heaviest(self, epoch: int, split: Split) -> Work:
        """The epoch's micro-batch with the most padded audio, and the one with the longest clip."""
        plan = self.plan(epoch)
        costs = self.rules.cost(plan.draws["samples"].astype(np.int64))
        starts = np.unique(plan.bounds[:, 0])
        longest = np.maximum.reduceat(costs, starts)[starts.searchsorted(plan.bounds[:, 0])]
        padded = longest * (plan.bounds[:, 1] - plan.bounds[:, 0])
        candidates = {*np.argsort(padded)[-16:].tolist(), int(longest.argmax())}
        alone = Split(0, 1, split.processes * split.accumulation)
        hands = [hand for each in sorted(candidates) for hand in self.request(epoch, each, 0, alone).hands]

        def peak(hand: Hand) -> int:
            return int(self.rules.cost(np.array([row.samples for row, _ in hand.clips], np.int64)).max(initial=0))

        return Work([max(hands, key=lambda hand: peak(hand) * len(hand.clips)), max(hands, key=peak)])


def evaluation_requests(
    corpus: Corpus, encoder: TextEncoder, rules: ClipRules, batch_seconds: float, split: Split
) -> Iterator[Work]:
    """Every utterance with audio goes to exactly one rank, and all ranks get the same number of batches.

    A row that the model cannot be trained on is still transcribed.
    """
    index, targets = corpus.index, encoder.targets(corpus.index)
    rows = np.flatnonzero(corpus.chosen & (index.samples > 0))
    samples = index.samples[rows].astype(np.int64)
    fits = rules.fits(samples, targets["tokens"][rows], targets["repeats"][rows])
    batches = batches_by_cost(rules.cost(samples), batch_seconds * SAMPLE_RATE)
    for first in range(0, len(batches), split.processes):
        clips = []
        for place in batches[first + split.rank] if first + split.rank < len(batches) else ():
            utterance = index[int(rows[place])]
            tokens = encoder.encode(utterance.text) if fits[place] else []
            row = Row(utterance, int(samples[place]), tokens, float(fits[place]), place=int(rows[place]))
            clips.append((row, 1.0))
        long_rows = [row for row, _ in clips if row.samples > rules.longest_clip]
        yield Work([Hand([clip for clip in clips if clip[0].samples <= rules.longest_clip])], long_rows=long_rows)
