"""Turns the plan of each epoch into what one rank must load for each training step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, product

import numpy as np

from asr_train.core.batch import Row
from asr_train.core.seeds import derive_seed
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.sampling.partition import Owners, partition
from asr_train.data.sampling.plan import Plan, PlanSettings, Pool, plan_epoch, quotas
from asr_train.data.sampling.replay import epoch_mix
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepRequest, Topology
from asr_train.data.targets import ClipRules, TextEncoder
from asr_train.storage.pieces import block_id


@dataclass
class Position:
    """How far a run has come in its data."""

    step: int = 0  # steps done in the run
    epoch: int = 0
    step_in_epoch: int = 0

    def advance(self, ends_epoch: bool) -> None:
        self.step += 1
        self.step_in_epoch += 1
        if ends_epoch:
            self.epoch += 1
            self.step_in_epoch = 0


class Sampler:
    def __init__(
        self,
        corpora: Sequence[Corpus],
        config: DataConfig,
        seed: int,
        text_encoder: TextEncoder,
        rules: ClipRules,
        repeats: int = 1,
    ) -> None:
        """`repeats` is the number of steps in a row that get the same clips."""
        self.corpora = corpora
        self.text_encoder = text_encoder
        self.rules = rules
        self.settings = PlanSettings(
            seed, config.step_seconds, config.augment.speeds, config.sort_pool, config.shard_window, repeats
        )
        seconds = [corpus.seconds for corpus in corpora]
        self.shares, self.epoch_seconds = epoch_mix(corpora, config.temperature)
        self.quotas = quotas([len(corpus) for corpus in corpora], seconds, self.shares, self.epoch_seconds)
        self.targets = [text_encoder.targets(corpus.index) for corpus in corpora]
        pools = [
            Pool(corpus.rows.astype(np.int32), corpus.index.samples, corpus.index.columns["shard"], quota)
            for corpus, quota in zip(corpora, self.quotas, strict=True)
        ]
        self.plan = lru_cache(maxsize=1)(partial(plan_epoch, pools, self.settings))
        self._owners: dict[tuple[int, tuple[int, ...]], Owners] = {}  # of the latest epoch

    def steps_in(self, epochs: int) -> int:
        """The number of steps in so many epochs. Epochs differ by a few, so each is planned and counted.

        After a million clips the remaining epochs are estimated, in the same way in every resume.
        """
        counted = min(epochs, max(1, 1_000_000 // sum(self.quotas)), 1000)
        return sum(len(self.plan(epoch)) for epoch in range(counted)) * epochs // counted

    def requests(self, start: Position, topology: Topology) -> Iterator[StepRequest]:
        """The requests for all steps after `start`, without end."""
        steps = count(start.step + 1)
        first = start.step_in_epoch
        for epoch in count(start.epoch):
            for number in range(first, len(self.plan(epoch))):
                yield self.request(epoch, number, next(steps), topology)
            first = 0

    def request(self, epoch: int, number: int, step: int, topology: Topology) -> StepRequest:
        """This rank's part of a step. `number` counts within the epoch, and `step` within the run."""
        plan = self.plan(epoch)
        draws, seeds = plan.step(number)
        parts = self._partition(epoch, draws, topology)
        specs = []
        for part in range(topology.rank, len(parts), topology.processes):
            pairs = zip(draws[parts[part]], seeds[parts[part]].tolist(), strict=True)
            clips = [self._clip(plan, draw, seed) for draw, seed in pairs]
            simultaneous = parts[part - topology.rank :][: topology.processes]
            dropout_seed = derive_seed(self.settings.seed, "micro-batch", step, part)
            specs.append(MicroBatchSpec(clips, dropout_seed, most_rows=max(map(len, simultaneous))))
        request = StepRequest(specs, step, ends_epoch=number + 1 == len(plan))
        blocks = np.array([block_id(ref) for ref in request.audio if ref.remote], np.int64)
        if topology.nodes:
            blocks = blocks[self._owners_in(epoch, topology).of(blocks) == topology.nodes[topology.rank]]
        return replace(request, blocks=frozenset(blocks.tolist()))

    def imbalance(self, topology: Topology) -> float:
        """How many times its share the busiest node has to do in a step, over a sample of the first epoch."""
        plan = self.plan(0)
        nodes = np.array(topology.nodes * topology.accumulation)
        busiest = 0.0
        even = 0.0
        for number in range(0, len(plan), 1 + len(plan) // 50):
            draws, _ = plan.step(number)
            costs = self._costs(draws)
            loads = [costs[part].sum() for part in self._partition(0, draws, topology)]
            busiest += (np.bincount(nodes, loads) / np.bincount(nodes)).max()
            even += np.mean(loads)
        return busiest / even

    def heaviest(self, epoch: int, topology: Topology) -> StepRequest:
        """Two micro-batches of the epoch: the costliest with its padding, and the one with the costliest clip."""
        plan = self.plan(epoch)
        starts = np.unique(plan.bounds[:, 0])
        peaks = np.maximum.reduceat(self._costs(plan.draws), starts)[starts.searchsorted(plan.bounds[:, 0])]
        padded = peaks * (plan.bounds[:, 1] - plan.bounds[:, 0])
        candidates = {*np.argsort(padded)[-16:].tolist(), int(peaks.argmax())}
        if topology.nodes:
            ranks = [replace(topology, rank=rank) for rank in range(topology.processes)]
        else:
            ranks = [Topology(accumulation=topology.micro_batches)]  # one that gets the micro-batches of all
        specs = []
        for number, rank in product(sorted(candidates), ranks):
            specs += self.request(epoch, number, 0, rank).micro_batches

        def peak(spec: MicroBatchSpec) -> int:
            samples = np.array([clip.row.samples for clip in spec.clips], np.int64)
            tokens = np.array([len(clip.row.tokens) for clip in spec.clips], np.int64)
            return int(self.rules.training_cost(samples, tokens).max(initial=0))

        return StepRequest([max(specs, key=lambda spec: peak(spec) * len(spec.clips)), max(specs, key=peak)])

    def _partition(self, epoch: int, draws: np.ndarray, topology: Topology) -> list[np.ndarray]:
        if not topology.nodes:
            return partition(self._costs(draws), topology.micro_batches)
        blocks = self._blocks(self._first_utterances(self.plan(epoch), draws))
        return self._owners_in(epoch, topology).partition(self._costs(draws), blocks, topology)

    def _owners_in(self, epoch: int, topology: Topology) -> Owners:
        key = (epoch, topology.nodes)
        if key not in self._owners:
            plan = self.plan(epoch)
            blocks = self._blocks(self._first_utterances(plan, plan.draws))
            self._owners = {key: Owners(blocks, plan.draws["samples"], topology.nodes)}
        return self._owners[key]

    def _first_utterances(self, plan: Plan, draws: np.ndarray) -> np.ndarray:
        """The corpus and row that each draw starts with."""
        return draws

    def _blocks(self, draws: np.ndarray) -> np.ndarray:
        return _by_corpus(draws, [corpus.index.columns["block"] for corpus in self.corpora])

    def _clip(self, plan: Plan, draw: np.void, seed: int) -> ClipRequest:
        corpus = int(draw["corpus"])
        speed, samples = self._as_played(draw)
        utterance = self.corpora[corpus].index[int(draw["row"])]
        tokens = self.text_encoder.encode(utterance.text, utterance.language)
        return ClipRequest(Row(utterance, samples, tokens, seed=seed, corpus=corpus), speed)

    def _as_played(self, draw: np.void) -> tuple[float, int]:
        """An utterance's speed and samples: as drawn, or its own if the model cannot take it at that speed."""
        corpus, speed, row, samples, *_ = draw.item()
        target = self.targets[corpus][row : row + 1]
        if self.rules.fits(np.array([samples]), target["tokens"], target["repeats"])[0]:
            return self.settings.speeds[speed], samples
        return 1.0, int(self.corpora[corpus].index.samples[row])

    def _costs(self, draws: np.ndarray) -> np.ndarray:
        tokens = _by_corpus(draws, [targets["tokens"] for targets in self.targets])
        return self.rules.training_cost(draws["samples"].astype(np.int64), tokens)


def _by_corpus(draws: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """[draws]: each one's value in its own corpus's column."""
    values = np.zeros(len(draws), np.int64)
    for corpus, column in enumerate(columns):
        own = draws["corpus"] == corpus
        values[own] = column[draws["row"][own]]
    return values
