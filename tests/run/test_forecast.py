"""What a run says of its time and disk, and the dry run."""

import re
import shutil
from functools import partial

import pytest
import transformers

from asr_train.cli.main import train_main
from tests.support.harness import Run, assert_identical, contents, train_with_small_files

LARGER = ("model.width=128", "model.feed_forward=512")  # so that the weights outweigh the other files


@pytest.fixture
def run(tmp_path, train_set, valid_set):
    return Run(tmp_path / "new/run", train_set, f"data.valid={valid_set}", "train.max_epoch=3", *LARGER)


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


@pytest.mark.parametrize("settings", ["", "checkpoint.keep_optimizer_states=1 optim=adamw", "data.valid=null"])
def test_a_dry_run_leaves_nothing_and_foretells_steps_and_disk(tmp_path, run, settings):
    said = run.train("--dry-run", *settings.split()).last.out
    assert list(tmp_path.iterdir()) == []
    assert [line.partition(":")[0] for line in said.splitlines()] == ["Steps", "Time", "Memory", "Disk"]
    run.train(*settings.split())
    assert f"Steps: {run.result()['step']}\n" in said
    assert float(re.search(r"about ([\d.]+) MB at the end", said)[1]) == pytest.approx(megabytes(run.folder), rel=0.05)


@pytest.fixture
def adapter_run(tmp_path, hub, new_run):
    """Its tokenizer has 5 MB, and its weights next to nothing."""
    source = shutil.copytree(hub / "whisper", tmp_path / "whisper")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = "x" * 5_000_000
    tokenizer.save_pretrained(source)
    return new_run(tmp_path / "run", "whisper", f"model.pretrained={source}", "model.lora.rank=2")


def test_a_tokenizer_counts_in_what_is_needed_and_in_what_is_already_there(adapter_run):
    run = adapter_run.train("train.max_steps=4", "checkpoint.interval=1")
    stated = re.search(r"about ([\d.]+) MB at the end", run.last.err)[1]
    assert float(stated) == pytest.approx(megabytes(run.folder), rel=0.05)
    assert run.train("train.max_steps=5", entry=partial(train_on_a_small_disk, free=20_000_000)).result()["step"] == 5


def test_no_room_for_the_tokenizer_gives_a_message(adapter_run):
    adapter_run.attempt("train.max_steps=1", entry=partial(train_with_small_files, 1_000_000)).refused(
        "Cannot write", "File too large"
    )


def test_a_dry_run_times_the_steps(run):
    said = run.train("--dry-run", "train.max_steps=3", fault="slow:*").last.out
    assert float(re.search(r"([\d.]+) s a step", said)[1]) >= 0.3


def test_a_dry_run_of_a_stopped_run_counts_what_is_left_and_changes_nothing(run):
    run.train("train.max_steps=9", fault="SIGTERM:4")
    before = contents(run.folder)
    assert "Steps: 5\n" in run.train("--dry-run", "train.max_steps=9", processes=2).last.out
    assert contents(run.folder) == before
    run.attempt("--dry-run", "seed=1").refused("no longer the same run")
    assert "already finished" in run.train().train("--dry-run").last.err


def train_on_a_small_disk(arguments, free=10_000_000):
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=free)
    train_main(arguments)


def test_too_little_disk_is_refused_before_the_first_step(run):
    for flags in (["--dry-run"], []):
        run.attempt(*flags, entry=train_on_a_small_disk).refused("only 10 MB is free", "keep_optimizer_states")
        assert not (run.folder / "metrics.jsonl").exists()
    run.train("checkpoint.check_space=false", entry=train_on_a_small_disk, fault="SIGTERM:18")
    run.train("checkpoint.check_space=true", entry=train_on_a_small_disk)  # its own checkpoints count towards it


def train_and_state_the_time_soon(arguments):
    from asr_train.training import forecast

    forecast._MOST_TIMED = 1
    train_main(arguments)


@pytest.mark.parametrize(
    ("engine", "processes"),
    [("seed=0", 1), *(pytest.param(each, 2, marks=pytest.mark.slow) for each in ("fsdp=full", "deepspeed=zero3"))],
)
def test_stating_the_time_changes_no_result(tmp_path, train_set, two_clips, engine, processes):
    settings = (f"data.valid={two_clips}", "train.max_steps=4", "model.dropout=0.1", engine)
    silent = Run(tmp_path / "silent", train_set, *settings).train(processes=processes)
    run = silent.again(tmp_path / "run", "train.estimate_time=true")
    run.train(processes=processes, entry=train_and_state_the_time_soon)
    assert re.search(r"Disk: about .*step 3/4.*Time: about .* a validation.*step 4/4", run.last.err, re.DOTALL)
    assert_identical(run, silent)


def test_a_real_run_times_its_steps_and_then_counts_the_saves_by_the_clock(run):
    settings = ("data.valid=null", "train.max_steps=6", "checkpoint.minutes=1e-6", "train.estimate_time=true")
    said = run.train(*settings, entry=train_and_state_the_time_soon, fault="slow:3").last.err
    assert float(re.search(r"([\d.]+) s a step", said)[1]) >= 0.3
    stated = re.search(r"checkpoint.minutes: about ([\d.]+) MB at the end", said)[1]
    assert float(stated) == pytest.approx(megabytes(run.folder), rel=0.05)
