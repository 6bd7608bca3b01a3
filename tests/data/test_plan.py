"""Properties of an epoch's plan and of its partition."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from asr_train.core.seeds import permutation, scramble
from asr_train.data.sampling.partition import batches_by_cost, partition
from asr_train.data.sampling.plan import PlanSettings, Pool, mixing_shares, plan_epoch, quotas

SETTINGS = PlanSettings(seed=0, step_seconds=200, speeds=[0.9, 1.0, 1.1], sort_pool=4096, shard_window=4)


def pool_of(seconds, quota=None, shards=None):
    count = len(seconds)
    shards = np.zeros(count, np.uint32) if shards is None else shards
    return Pool(np.arange(count), (np.asarray(seconds) * 16000).astype(np.uint32), shards, quota or count)


def steps_of(plan):
    return [plan.step(number)[0] for number in range(len(plan))]


def test_the_random_numbers_are_splitmix64s_published_ones():
    assert scramble(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("seed", range(25))
def test_an_epoch_holds_each_utterance_once_in_steps_within_the_budget(seed):
    draw = np.random.default_rng(seed)
    pool = pool_of(draw.uniform(0.1, 30, draw.integers(1, 400)))
    pool = pool._replace(rows=pool.rows[:: 1 + seed % 2], quota=len(pool.rows[:: 1 + seed % 2]))
    settings = replace(SETTINGS, seed=seed, step_seconds=draw.uniform(5, 300), sort_pool=int(draw.integers(1, 500)))
    plan = plan_epoch([pool], settings, seed % 3)
    steps = steps_of(plan)
    assert sorted(np.concatenate(steps)["row"]) == pool.rows.tolist()
    assert len({int(each) for number in range(len(plan)) for each in plan.step(number)[1]}) == len(pool.rows)
    for step in steps:
        assert len(step) == 1 or 0 < step["samples"].sum() <= settings.step_seconds * 16000 + 1
        assert (
            np.abs(pool.samples[step["row"]] / np.take(settings.speeds, step["speed"]) - step["samples"]).max() <= 0.5
        )
        parts = partition(step["samples"].astype(int), count := int(draw.integers(1, 9)))
        assert len(parts) == count
        assert sorted(np.concatenate(parts)) == list(range(len(step)))
        assert (
            max(step["samples"][part].sum() for part in parts) <= step["samples"].sum() / count + step["samples"].max()
        )
    batches = batches_by_cost(pool.samples.astype(int), 40 * 16000)
    assert sorted(np.concatenate(batches)) == list(range(len(pool.samples)))
    assert all(len(batch) * pool.samples[batch].max() <= 40 * 16000 for batch in batches)


@pytest.mark.parametrize("count", [2_000, 30_000])
def test_padding_is_low_and_steps_change_with_epoch_and_seed(count):
    pool, settings = pool_of(np.random.default_rng(0).uniform(2, 20, count)), replace(SETTINGS, speeds=[1.0])
    plans = [
        plan_epoch([pool], replace(settings, seed=seed), epoch) for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    first, again, *others = ({frozenset(step["row"].tolist()) for step in steps_of(plan)} for plan in plans)
    assert first == again
    assert all(len(first & other) < 0.05 * len(first) for other in others)
    padded = sum(len(step) * int(step["samples"].max()) for step in steps_of(plans[0]))
    assert 1 - pool.samples.sum() / padded < 0.025


def test_shares_follow_weights_or_temperature():
    assert mixing_shares([900, 100], [None, None], 1) == pytest.approx([0.9, 0.1])
    assert mixing_shares([900, 100], [None, None], 2) == pytest.approx([0.75, 0.25])
    assert mixing_shares([900, 100], [None, 3], 1) == pytest.approx([0.25, 0.75])
    assert quotas([90, 50], [900, 100], np.array([0.9, 0.1])) == [90, 50]
    assert quotas([90, 50], [900, 100], np.array([0.25, 0.75])) == [25, 375]


def test_a_corpus_is_used_up_before_any_of_it_comes_again():
    pools, seen = [pool_of([3] * 50, quota=20), pool_of([1] * 7, quota=16)], Counter()
    for epoch in range(9):
        seen.update(plan_epoch(pools, SETTINGS, epoch).draws[["corpus", "row"]].tolist())
        for corpus, pool in enumerate(pools):
            counts = [seen[corpus, row] for row in pool.rows]
            assert sum(counts) == (epoch + 1) * pool.quota
            assert max(counts) - min(counts) <= 1


def test_shards_are_read_a_few_at_a_time_whatever_their_names():
    shards = 1 + permutation(0, 20_000) // 500
    pool = pool_of(np.random.default_rng(0).uniform(2, 20, 20_000), shards=shards)
    settings = replace(SETTINGS, sort_pool=1000)
    rows = np.concatenate(steps_of(plan_epoch([pool], settings, 0)))["row"]
    assert sorted(rows) == pool.rows.tolist()
    assert max(len(set(shards[rows[start : start + 500]])) for start in range(0, 20_000, 250)) <= 12
    renamed = plan_epoch([pool._replace(shards=99 - shards)], settings, 0)
    assert np.array_equal(np.concatenate(steps_of(renamed))["row"], rows)
