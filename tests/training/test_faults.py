"""Several ranks, and what goes wrong among them."""

import json
import multiprocessing
import os
import signal
import time

import pytest
import torch

from asr_train.checkpoint.layout import damage
from asr_train.cli.main import train_main
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, Run, assert_identical, command, tensors


@pytest.fixture(scope="module")
def settings(two_clips):
    intervals = ("train.validate_interval=4", "train.log_interval=2")
    return (f"data.valid={two_clips}", "train.max_steps=8", "model.dropout=0.1", *intervals)


@pytest.fixture(scope="module")
def unbroken(once, train_set, settings):
    return once("faults-unbroken", lambda folder: Run(folder, train_set, *settings).train(processes=2))


def test_signals_save_at_the_next_step_and_change_nothing(tmp_path, train_set, settings, unbroken):
    run = Run(tmp_path, train_set, *settings, "data.num_workers=1")
    for fault, step in (("SIGTERM:1:1", 1), ("SIGINT:3", 3), ("SIGUSR1:valid:0", 4), ("SIGTERM:valid", 4)):
        run.train(processes=2, fault=fault)
        assert run.steps()[-1] == step
        assert f"Stopped by {fault.partition(':')[0]}" in run.last.err
        assert not run.rows("valid")
        assert not (run.folder / "final").exists()
    assert_identical(run.train(processes=2), unbroken)


def test_a_time_limit_saves_and_stops(tmp_path, train_set, settings, unbroken):
    run = Run(tmp_path, train_set, *settings).train("train.max_minutes=0.0001", processes=2)
    assert run.steps() == [1]
    assert "train.max_minutes" in run.last.err
    assert_identical(run.train(processes=2), unbroken)


def test_a_rank_that_raises_ends_the_job_with_its_cause(tmp_path, train_set, settings, unbroken):
    run = Run(tmp_path, train_set, *settings)
    outcome = run.start(processes=2, fault="raise:6:1").wait(60)
    assert outcome.statuses == [1, 1]
    assert "Stopping after a failure. Rank 1: ZeroDivisionError: the first cause" in outcome.err
    assert "In step 6, on rank 1, with: train" in (run.folder / "train.log").read_text()
    assert outcome.err.count("Traceback") == 1
    assert_identical(run.train(processes=2), unbroken)


def test_a_rank_that_dies_ends_the_job(tmp_path, train_set):
    assert Run(tmp_path, train_set).start(processes=2, fault="SIGKILL:2:1").wait(60).statuses == [
        1,
        -signal.SIGKILL,
    ]


@pytest.mark.parametrize(
    ("fault", "limit", "activity"),
    [("hang:2:1", "step", "a step"), ("hang:valid:1", "step", "validation"), ("hang:1:1", "startup", "start-up")],
)
@pytest.mark.slow
def test_a_hang_is_caught_and_its_stack_dumped(tmp_path, train_set, valid_set, settings, fault, limit, activity):
    run = Run(tmp_path, train_set, *settings, f"data.valid={valid_set}", f"train.{limit}_timeout_seconds=6")
    outcome = run.start(processes=2, fault=fault).wait(60)
    assert outcome.statuses == [1, 1]
    assert f"during {activity} within train.{limit}_timeout_seconds=6" in outcome.err
    assert "faulty.py" in outcome.err


@pytest.mark.slow
def test_a_validation_may_last_longer_than_the_timeout(tmp_path, train_set, valid_set):
    settings = (f"data.valid={train_set}", "train.step_timeout_seconds=4", "train.accum_grad=3")
    run = PlainRun(tmp_path, valid_set, *settings)
    assert run.train("train.max_steps=2", fault="slow:valid").column("utterances", "valid") == [24]


def test_two_jobs_cannot_write_one_folder(tmp_path, train_set):
    run = Run(tmp_path, train_set, "train.max_steps=1000")
    first = run.start(fault="slow:*")
    run.wait_for_step(1)
    second = run.attempt(processes=2)
    os.kill(first.ranks[0].pid, signal.SIGTERM)
    first.wait().succeeded()
    assert second.refused("Another job").statuses == [2, 2]


def test_unequal_shards_a_slow_rank_and_one_validation_clip(tmp_path, valid_set):
    for name, count in (("few", 3), ("many", 30)):
        command("pack", tone_corpus(tmp_path / name, count, count, name), tmp_path / f"{name}-shards").succeeded()
    (tmp_path / "data.list").write_text("few-shards/shard-000000.tar\nmany-shards/shard-000000.tar\n")
    clip = read_rows(valid_set)[0]
    one = write_rows(tmp_path / "one.jsonl", [clip | {"audio": str(valid_set.parent / clip["audio"])}])
    run = Run(tmp_path / "run", tmp_path / "data.list", f"data.valid={one}", "train.max_epoch=1")
    run.train(processes=2, fault="slow:*:1")
    assert sum(run.column("utterances")) == 33
    assert (run.column("utterances", "valid"), run.column("words", "valid")) == ([1], [len(clip["text"].split())])


@pytest.fixture(scope="module")
def with_layer_drop(once, train_set):
    settings = ("model.layer_drop=0.5", "train.max_steps=5", "optim.lr=1e-3")
    return once("layer_drop", lambda folder: PlainRun(folder, train_set, *settings).train("train.accum_grad=4"))


@pytest.mark.parametrize("engine", ["seed=0", "fsdp=full", *(f"deepspeed=zero{stage}" for stage in range(4))])
@pytest.mark.slow
def test_layer_drop_with_recomputation_trains_alike_under_each_engine(tmp_path, with_layer_drop, engine):
    alone = with_layer_drop
    run = alone.again(tmp_path, "activation_checkpointing=true", "train.accum_grad=2")
    assert run.train(engine, processes=2).column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    # A norm cannot tell when gradients have changed places.
    ours, theirs = (tensors(each.checkpoint() / "optimizer") for each in (run, alone))
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-4)


def train_with_a_skewed_clock(arguments):
    if os.environ["RANK"] == "1":
        true_time, start = time.monotonic, time.monotonic()
        time.monotonic = lambda: start + (true_time() - start) / 7
    train_main(arguments)


def test_timed_saves_agree_despite_skewed_clocks(tmp_path, train_set):
    run = PlainRun(
        tmp_path, train_set, "checkpoint.minutes=0.008", "train.max_steps=8", "checkpoint.keep_nbest_models=9"
    )
    run.train(processes=2, fault="slow:*", entry=train_with_a_skewed_clock)
    assert len(run.steps()) >= 3
    assert all(damage(run.checkpoint(step)) is None for step in run.steps())


def test_a_save_every_step_keeping_one(tmp_path, train_set):
    run = Run(tmp_path, train_set, "checkpoint.interval=1", "checkpoint.keep_nbest_models=1", "train.max_steps=8")
    run.train(processes=2)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-000000008"]
    assert damage(run.checkpoint()) is None


def test_out_of_memory(tmp_path, train_set):
    settings = ("train.max_steps=4", "checkpoint.interval=2", "data.step_seconds=6")
    roomy = Run(tmp_path / "roomy", train_set, *settings).train()
    alone = Run(tmp_path / "alone", train_set, *settings).train(fault="oom:3")
    assert "Out of memory in step 3" in alone.last.err
    several = Run(tmp_path / "several", train_set, *settings)
    outcome = several.start(processes=2, fault="oom:3:1").wait(60)
    assert outcome.statuses == [1, 2]
    assert "Raise train.accum_grad" in outcome.err
    assert several.steps() == [2]
    several.train("train.accum_grad=8", processes=2, fault="oom:3:1")
    for run in (alone, several):
        assert run.column("grad_norm") == pytest.approx(roomy.column("grad_norm"), rel=1e-4)
        assert run.column("utterances") == roomy.column("utterances")


def train_with_little_memory(arguments):
    from asr_train.training import memory

    memory.free_bytes = lambda device: 1_500_000 if os.environ["RANK"] == "1" else 10**12
    train_main(arguments)


@pytest.fixture(scope="module")
def roomy(once, train_set):
    settings = ("train.max_steps=2", "data.step_seconds=20", "train.accum_grad=auto")
    return once("roomy", lambda folder: Run(folder, train_set, *settings).train())


@pytest.mark.parametrize("engine", ["seed=0", "fsdp=full", "deepspeed=zero3", "deepspeed=zero2_offload"])
@pytest.mark.slow
def test_automatic_accumulation_fits_the_tightest_rank(tmp_path, roomy, engine):
    assert "in 1 micro-batch" in roomy.last.err
    tight = roomy.again(tmp_path).train(engine, processes=2, entry=train_with_little_memory)
    assert any(f"in {count} micro-batch" in tight.last.err for count in (4, 8, 16))
    assert tight.column("grad_norm") == pytest.approx(roomy.column("grad_norm"), rel=1e-4)


def train_and_list_collections(arguments):
    import gc

    from tests.support.faulty import Faulty

    steps, losses = [], Faulty.losses
    Faulty.losses = lambda model, batch: steps.append(batch.step) or losses(model, batch)
    gc.callbacks.append(lambda phase, _: phase == "start" and steps and steps[-1] < 10 and print(steps[-1], flush=True))
    train_main(arguments)


def test_garbage_is_collected_at_the_same_steps_and_traces_are_written(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "train.gc_interval=4", "train.max_steps=10", "train.profile_steps=[10]")
    run.train(processes=2, entry=train_and_list_collections)
    assert sorted(run.last.out.split()[:-2]) == ["4", "4", "8", "8"]
    for rank in (0, 1):
        trace = json.loads((run.folder / "profile" / f"step-10-rank-{rank}.json").read_text())
        assert any(event.get("name") == "aten::linear" for event in trace["traceEvents"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_deterministic_gpu_run_resumes_bit_for_bit(tmp_path, train_set, settings, precision):
    on_gpu = (*settings, "device=cuda", "deterministic=true", f"precision={precision}", "train.accum_grad=auto")
    processes = min(2, torch.cuda.device_count())
    whole = Run(tmp_path / "whole", train_set, *on_gpu).train(processes=processes)
    run = Run(tmp_path / "run", train_set, *on_gpu).train(processes=processes, fault="SIGTERM:3")
    assert_identical(run.train(processes=processes), whole)


def train_with_spawned_workers(arguments):
    multiprocessing.set_start_method("spawn", force=True)
    train_main(arguments)


@pytest.mark.slow
def test_spawned_workers_as_on_macos_give_the_same_run(tmp_path, train_set):
    run = PlainRun(tmp_path / "run", train_set, "train.max_steps=3", "data.num_workers=1")
    assert_identical(
        run.train(entry=train_with_spawned_workers), PlainRun(tmp_path / "plain", train_set).train("train.max_steps=3")
    )
