"""Plans which utterances each step of an epoch contains.

The plan depends on the seed, the epoch and the data, but not on the number of ranks. A "draw" is one use of an
utterance in an epoch: its corpus, its row in that corpus's index, its speed, and its length at that speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asr_train.core.seeds import derive_seed, permutation, scramble, uniforms
from asr_train.core.utterance import SAMPLE_RATE

# Lengths get up to this much relative noise before sorting, so that even a small corpus is batched anew each epoch.
LENGTH_JITTER = 0.03


class Pool(NamedTuple):
    """What the plan needs to know about one corpus."""

    rows: np.ndarray  # [usable utterances]: their rows in the index
    samples: np.ndarray  # [rows of the index]: each utterance's length
    shards: np.ndarray  # [rows of the index]: each utterance's shard ID, or 0 if it is not in a shard
    quota: int  # how many utterances it contributes to each epoch


@dataclass(frozen=True)
class PlanSettings:
    seed: int
    step_seconds: float
    speeds: Sequence[float]
    sort_pool: int
    shard_window: int
    repeats: int = 1


DRAW = np.dtype([("corpus", np.uint16), ("speed", np.uint16), ("row", np.int32), ("samples", np.uint32)])


@dataclass(frozen=True)
class Plan:
    draws: np.ndarray  # [draws] of DRAW
    bounds: np.ndarray  # [steps, 2]: where each step starts and ends in `draws`
    seed: int

    def __len__(self) -> int:
        return len(self.bounds)

    def step(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A step's draws, and a seed for each."""
        start, end = self.bounds[number]
        return self.draws[start:end], scramble(self.seed, np.arange(start, end))


def mixing_shares(seconds: Sequence[float], weights: Sequence[float | None], temperature: float) -> np.ndarray:
    """Each corpus's share of an epoch's audio."""
    if any(weights):
        sizes = np.array([weight or 1.0 for weight in weights])
    else:
        sizes = (np.array(seconds) / max(seconds)) ** (1 / temperature)
    return np.asarray(sizes / sizes.sum())


def quotas(
    counts: Sequence[int], seconds: Sequence[float], shares: np.ndarray, epoch_seconds: float | None = None
) -> list[int]:
    """Utterances per epoch from each corpus. By default an epoch holds as much audio as all corpora together."""
    passes = shares * (epoch_seconds or sum(seconds)) / np.array(seconds)
    return [max(1, round(count * float(each))) for count, each in zip(counts, passes, strict=True)]


def plan_epoch(pools: Sequence[Pool], settings: PlanSettings, epoch: int) -> Plan:
    seed = derive_seed(settings.seed, "plan", epoch)
    draws = draw_epoch(pools, settings, epoch)
    speeds = np.array(settings.speeds)
    starts = np.arange(0, len(draws), settings.sort_pool)
    for number, start in enumerate(starts):
        group = draws[start : start + settings.sort_pool]
        speed, jitter = uniforms(derive_seed(seed, number), 2 * len(group)).reshape(2, -1)
        group["speed"] = speed * len(speeds)
        group["samples"] = np.rint(group["samples"] / speeds[group["speed"]])
        group[:] = by_length(group, jitter, number)
    return Plan(draws, steps_of(draws, starts, settings, seed), derive_seed(seed, "draws"))


def draw_epoch(pools: Sequence[Pool], settings: PlanSettings, epoch: int) -> np.ndarray:
    """[draws] of DRAW, in random order and without their speeds."""
    return _interleave([_take_quota(pool, number, settings, epoch) for number, pool in enumerate(pools)])


def by_length(group: np.ndarray, jitter: np.ndarray, number: int) -> np.ndarray:
    """A group sorted by length. The direction alternates, so a step that spans two still has similar lengths."""
    lengths = group["samples"] * (1 + LENGTH_JITTER * jitter)
    if number % 2 == 0:
        lengths = -lengths
    return np.asarray(group[np.argsort(lengths)])


def steps_of(draws: np.ndarray, group_starts: np.ndarray, settings: PlanSettings, seed: int) -> np.ndarray:
    """[steps, 2]: the bounds of the steps, shuffled only within their group so that few shards are read at a time."""
    bounds = cut(draws["samples"], round(settings.step_seconds * SAMPLE_RATE))
    groups = group_starts.searchsorted(bounds[:, 0], "right")
    shuffled = np.lexsort((scramble(seed, np.arange(len(bounds))), groups))
    return np.asarray(bounds[shuffled.repeat(settings.repeats)])


def cut(sizes: np.ndarray, budget: int) -> np.ndarray:
    """Splits `sizes` into consecutive parts, each as large as `budget` allows. Returns [parts, 2]: starts and ends.

    An entry that exceeds the budget gets a part to itself.
    """
    ends = np.cumsum(sizes, dtype=np.int64)
    edges = [0]
    start = 0
    used = 0  # by the parts so far
    while start < len(ends):
        start = max(start + 1, int(ends.searchsorted(used + budget, "right")))
        used = ends[start - 1]
        edges.append(start)
    return np.array([edges[:-1], edges[1:]], np.int64).T


def _take_quota(pool: Pool, number: int, settings: PlanSettings, epoch: int) -> np.ndarray:
    """One corpus's draws for an epoch. Each epoch takes the next slice of an endless series of shuffled passes."""
    size = len(pool.rows)
    first = epoch * pool.quota
    laps = range(first // size, (first + pool.quota - 1) // size + 1)
    seeds = (derive_seed(settings.seed, "corpus", number, lap) for lap in laps)
    rows = np.concatenate([shuffled_by_shard(pool, seed, settings.shard_window) for seed in seeds])
    draws = np.zeros(pool.quota, DRAW)
    draws["corpus"] = number
    draws["row"] = rows[first % size :][: pool.quota]
    draws["samples"] = pool.samples[draws["row"]]
    return draws


def shuffled_by_shard(pool: Pool, seed: int, window: int) -> np.ndarray:
    """Takes the shards in random order, `window` at a time, and shuffles the utterances within each window."""
    order = permutation(seed, len(pool.rows))
    if not pool.shards.any():
        return np.asarray(pool.rows[order])
    _, first_seen, shard_of_row = np.unique(pool.shards[pool.rows], return_index=True, return_inverse=True)
    # The shuffle is keyed by each shard's first position, not by its name, which changes when a corpus is moved.
    turn = np.argsort(np.argsort(scramble(derive_seed(seed, "shards"), first_seen))) // window
    return np.asarray(pool.rows[order[np.argsort(turn[shard_of_row[order]], kind="stable")]])


def _interleave(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    places = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts])
    return np.concatenate(parts)[np.argsort(places, kind="stable")]
