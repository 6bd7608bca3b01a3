"""An outage changes a run's speed, never its result."""

import errno
import os
import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import soundfile

from asr_train.cli.main import main, train_main
from asr_train.core.errors import UserError
from asr_train.data.loading.workers import Workers
from tests.support.corpora import read_rows, speak, tone_corpus, write_rows
from tests.support.harness import Job, PlainRun, Run, assert_identical, command

ON_TWO_RANKS = ["train.accum_grad=1", "data.augment.noise_probability=1"]


def project_in(folder, kind=Run):
    """Each manifest lies outside the folder of its audio."""
    for name, count in (("train", 24), ("valid", 7)):
        rows = read_rows(tone_corpus(folder / name, count, len(name) + count, name))
        write_rows(folder / f"{name}.jsonl", [row | {"audio": f"{name}/{row['audio']}"} for row in rows])
    for name in ("noise", "rooms"):
        (folder / name).mkdir()
        for letter in "ab":
            soundfile.write(folder / name / f"{letter}.wav", speak(letter * 3), 16000)
    settings = f"""data.valid={folder}/valid.jsonl data.augment.noise_dir={folder}/noise train.max_steps=12
        data.augment.reverb_dir={folder}/rooms train.validate_interval=4""".split()
    return kind(folder / "run", folder / "train.jsonl", *settings)


@pytest.fixture(scope="module")
def unbroken(once):
    return once("outages-unbroken", lambda folder: project_in(folder).train("train.accum_grad=2"))


@pytest.fixture(scope="module")
def unbroken_ranks(once):
    return once("outages-unbroken-ranks", lambda folder: project_in(folder).train(*ON_TWO_RANKS, processes=2))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = project_in(tmp_path)
    project.settings.append("train.accum_grad=2")
    return project


def away(name, seconds=0):
    """A shell command that moves a file away until the run has waited that long for it."""
    until_missed = "timeout 60 sh -c 'until grep -q \"Waiting for up to\" run/train.log; do sleep 0.1; done'"
    return f"[ -e once ] || {{ touch once; mv {name} away; ({until_missed}; sleep {seconds}; mv away {name}) & }}"


@pytest.mark.parametrize(("name", "workers"), [("train", 0), ("train", 2), ("valid", 1), ("noise", 0), ("rooms", 1)])
def test_audio_that_comes_back_is_waited_for(run, unbroken, name, workers):
    run.train(f"data.num_workers={workers}", fault="shell:3", shell=away(name))
    assert "Waiting for up to 120 s" in run.last.err
    assert_identical(run, unbroken)
    assert not read_rows(run.folder / "skipped.jsonl")


def test_a_file_that_is_being_copied_back_is_waited_for(run, unbroken):
    halve = "for f in train/*.wav noise/*.wav; do cp $f $f.whole; truncate -s 3000 $f; done"
    restore = "for f in train/*.wav noise/*.wav; do cat $f.whole > $f; done"
    run.train(fault="shell:2", shell=f"[ -e once ] || {{ touch once; {halve}; (sleep 1; {restore}) & }}")
    assert "is being written" in run.last.err
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_ranks_that_wait_for_one_anothers_audio_are_not_hung(run, unbroken_ranks, tmp_path):
    run.settings += [*ON_TWO_RANKS, "train.step_timeout_seconds=4"]
    clip = read_rows(tmp_path / "train.jsonl")[0]["audio"]
    run.train(processes=2, fault="shell:1:0", shell=away(clip, seconds=6))
    assert_identical(run, unbroken_ranks)
    assert "Reading works again" in run.last.err


@pytest.mark.parametrize(("name", "saved"), [("train", 3), ("valid", 4), ("noise", 3)])
def test_all_ranks_save_and_stop_if_it_does_not(run, unbroken_ranks, tmp_path, name, saved):
    run.settings += ON_TWO_RANKS
    outcome = run.attempt("data.retry_seconds=1", processes=2, fault="shell:3:0", shell=f"mv {name} away")
    outcome.refused("has not come back in 1 s", tmp_path / name, "data.skip_missing=true")
    assert (run.result()["state"], run.result()["step"], run.steps()) == ("failed", saved, [saved])
    Path("away").rename(name)
    assert_identical(run.train(processes=2), unbroken_ranks)


@pytest.mark.slow
def test_samples_that_a_step_reuses_survive_a_stop_without_data(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = project_in(tmp_path, PlainRun)  # which fits `trained`
    run.settings.append("train.accum_grad=2")
    run.settings += [f"init_from.path={trained.folder}", "objective=grpo", "objective.group=2", "train.max_steps=3"]
    reference = run.again(tmp_path / "reference").train()
    run.attempt("data.retry_seconds=0", entry=train_with_a_disk_that_fails_in_step_2).refused("Input/output error")
    assert run.steps() == [1]
    assert_identical(run.train(), reference)


def train_with_a_disk_that_fails_in_step_2(arguments):
    log = Path("run/metrics.jsonl")
    failing(lambda path: path.endswith(".wav") and log.exists() and log.stat().st_size, errno.EIO)
    train_main(arguments)


def failing(fails, code):
    def hook(event, details):
        if event == "open" and fails(str(details[0])):
            raise OSError(code, os.strerror(code))

    sys.addaudithook(hook)


def test_a_signal_ends_the_wait_with_a_save(run, unbroken):
    run.train(fault="shell:3", shell="[ -e away ] || { mv train away; (sleep 1; kill -TERM $PPID) & }")
    assert run.result() == {"state": "stopped", "step": 3, "cause": "SIGTERM"}
    job = run.start()  # and a resume in the middle of the outage waits too
    while "cannot be read now" not in (run.folder / "train.log").read_text():
        assert job.ranks[0].is_alive(), job.wait().err
        time.sleep(0.1)
    Path("away").rename("train")
    job.wait().succeeded()
    assert_identical(run, unbroken)


def test_what_is_really_gone_is_named_and_can_be_given_up(run, unbroken, tmp_path):
    run.train("train.max_steps=4")
    clip, valid = (read_rows(tmp_path / name)[0] for name in ("train.jsonl", "valid.jsonl"))
    for path in (clip["audio"], valid["audio"], "noise/a.wav"):
        Path(path).unlink()
    run.attempt("data.retry_seconds=0.5").refused(clip["id"], valid["id"], "noise/a.wav", "data.skip_missing=true")
    outcome = run.attempt("data.skip_missing=true", "data.retry_seconds=1000", "train.max_steps=16")
    assert outcome.status == 1, outcome.err  # its validation lacks a clip
    skipped = read_rows(run.folder / "skipped.jsonl")
    assert {row["id"] for row in skipped if "augmented" not in row["detail"]} == {clip["id"]}
    assert any("noise/a.wav" in row["detail"] for row in skipped)
    assert run.column("missing", "valid") == [0, 1, 1, 1]
    lost = [whole - ours for whole, ours in zip(unbroken.column("utterances"), run.column("utterances"), strict=False)]
    assert [step for step, count in enumerate(lost, 1) if count] == [
        row["step"] for row in skipped if "augmented" not in row["detail"] and row["step"] <= 12
    ]


def test_bytes_that_do_not_decode_are_skipped_and_named(run, tmp_path):
    clip = read_rows(tmp_path / "train.jsonl")[0]
    run.train(fault="shell:1", shell=f"echo garbage | tee {clip['audio']} noise/a.wav")
    skipped = read_rows(run.folder / "skipped.jsonl")
    assert {row["reason"] for row in skipped} == {"unreadable audio"}
    assert {row["id"] for row in skipped if "augmented" not in row["detail"]} == {clip["id"]}


def train_without_permission(arguments):
    failing(lambda path: "train0-" in path, errno.EACCES)
    train_main(arguments)


def test_a_passing_error_is_not_cached_and_does_not_prevent_a_resume(run, unbroken, tmp_path):
    first = run.again(tmp_path / "first").train(entry=train_without_permission)
    assert [row["step"] for row in read_rows(first.folder / "skipped.jsonl")] == [0] * 4
    second = run.again(tmp_path / "second").train("train.max_steps=4", entry=train_without_permission)
    assert_identical(run.train(), unbroken)
    assert_identical(second.train(), first)


def command_on_a_disk_that_stutters(arguments):
    failures = iter([True] * 3)
    failing(lambda path: path.endswith("002.wav") and next(failures, False), errno.EIO)
    main(arguments)


def test_indexing_and_evaluating_wait_too(run, trained):
    arguments = ["transcribe", str(trained.folder), "valid.jsonl"]
    while_indexing, while_decoding = (Job(command_on_a_disk_that_stutters, arguments).wait() for _ in range(2))
    for outcome in (while_indexing, while_decoding):
        assert "Reading works again" in outcome.succeeded().err
        assert outcome.out == command(*arguments).out


def test_a_worker_that_is_killed_is_started_again(run, unbroken):
    job = run.start("data.num_workers=2", fault="slow:*")
    for step in (1, 2):
        run.wait_for_step(step)
        psutil.Process(job.ranks[0].pid).children()[0].kill()
    assert "is started again" in job.wait().succeeded().err
    assert_identical(run, unbroken)


def divide_or_die(number):
    if number == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    return 100 // number


def use_workers():
    with closing(Workers(divide_or_die, 3)) as workers:
        assert list(workers.map(range(1, 13))) == [(number, 100 // number) for number in range(1, 13)]
        with pytest.raises(ZeroDivisionError):
            list(workers.map([0]))
        with pytest.raises(UserError, match="died 5 times"):
            list(workers.map(range(1, 30)))
    assert not psutil.Process().children()


def test_workers_keep_the_order_and_do_not_die_for_ever():
    Job(use_workers).wait().succeeded()


def test_other_commands_and_edits_do_not_disturb_a_running_job(run, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "cache"))
    job = run.start(fault="shell:2", shell="until [ -e go ]; do sleep 0.1; done")
    run.wait_for_step(1)
    for name in ("train.jsonl", "valid.jsonl"):
        write_rows(tmp_path / name, read_rows(tmp_path / name)[:2])
        for _ in range(3):
            command("check", name).succeeded()
    assert len(list(tmp_path.glob("cache/index-*/version-*"))) == 4  # the job's, and the newest
    command("report", run.folder).succeeded()
    run.attempt("train.max_steps=1").refused("Another job")
    assert run.result()["state"] == "running"
    shutil.rmtree(tmp_path / "cache")
    Path("go").touch()
    job.wait().succeeded()
    assert_identical(run, unbroken)


def test_a_clip_that_stays_empty_is_not_skipped(run, unbroken, tmp_path):
    clip = read_rows(tmp_path / "train.jsonl")[0]["audio"]
    run.train("train.max_steps=4")
    whole = Path(clip).read_bytes()
    Path(clip).write_bytes(b"")
    run.attempt("data.retry_seconds=3").refused(clip, "is empty")
    Path(clip).write_bytes(whole)
    assert_identical(run.train(), unbroken)


def test_giving_up_most_of_the_audio_is_refused_before_any_step(run):
    run.train("train.max_steps=4")
    Path("train").rename("away")
    run.attempt("data.skip_missing=true").refused("100% of a corpus's audio", "data.max_skipped_share")
    assert run.steps() == [4]


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(run, unbroken):
    run.attempt(entry=train_with_a_checkpoint_out_of_reach).refused("step-000000008", "may pass")
    assert not (run.folder / "final").exists()
    assert_identical(run.train(), unbroken)


def train_with_a_checkpoint_out_of_reach(arguments):
    failing(lambda path: "/step-000000008/model" in path, errno.ESTALE)
    train_main(arguments)
