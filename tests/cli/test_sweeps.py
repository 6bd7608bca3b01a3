"""`train --multirun`."""

import os
import shutil
import signal

import pytest

from asr_train.cli.main import main
from asr_train.config.job import Command
from asr_train.core.errors import UserError
from asr_train.run.sweep import swept_runs
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import Job, PlainRun, assert_identical, contents


def swept(train_set, *arguments):
    return swept_runs(Command([f"data.train={train_set}", *arguments]))


@pytest.mark.parametrize(
    ("argument", "read", "values"),
    [
        ("optim.lr=1e-3,3e-3", lambda config: config.optim.lr, [1e-3, 3e-3]),
        ("seed=range(1,4)", lambda config: config.seed, [1, 2, 3]),
        ("optim=choice(adamw,muon)", lambda config: config.optim.name, ["adamw", "muon"]),
        ("schedule=glob(co*)", lambda config: config.schedule.name, ["constant", "cosine"]),
        ("optim.betas=[0.9,0.98],[0.8,0.9]", lambda config: config.optim.betas, [[0.9, 0.98], [0.8, 0.9]]),
        (
            "train.tracker_project=2027_01_15,'a,b',../ü,it's,a/b,a_b",
            lambda config: config.train.tracker_project,
            ["2027_01_15", "a,b", "../ü", "it's", "a/b", "a_b"],
        ),
    ],
)
def test_hydras_syntax(tmp_path, train_set, argument, read, values):
    lists = ("data.augment.speeds=[0.9,1.0]", "train.trackers=[wandb]")  # which are not swept
    runs = swept(train_set, argument, *lists, f"output_dir={tmp_path}")
    assert [read(run.config) for run in runs] == values
    assert {run.folder.parent for run in runs} == {tmp_path}
    assert len({run.folder for run in runs}) == len(values)


def test_a_runs_folder_depends_only_on_its_values(train_set):
    small, large = swept(train_set, "seed=0,1", "optim.lr=1,2"), swept(train_set, "optim.lr=3,2,1", "seed=1,0")
    assert {run.folder for run in small} < {run.folder for run in large}
    assert str(small[0].folder) == "exp/default-sweep/optim.lr=1,seed=0"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("seed=0", "several values"),
        ("seed=0,-1", "seed is -1"),
        ("seed=0,", "empty"),
        ("seed=range(1000000000)", "more than 1,000"),
        ("optim.lr=interval(0,1)", "Cannot sweep"),
        ("output_dir=a,b", "Cannot sweep"),
        ("seed=0,1 seed=2", "set twice"),
    ],
)
def test_mistakes_are_found_before_any_run(train_set, arguments, words):
    with pytest.raises(UserError, match=words):
        swept(train_set, *arguments.split())


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_resumes_and_ranks(tmp_path, train_set, valid_set):
    single = PlainRun(tmp_path / "single", train_set, f"data.valid={valid_set}", "train.max_steps=30", "optim.lr=1e-2")
    arguments = ["train", "-m", *single.settings[:-1], f"output_dir={tmp_path}/sweep", "optim.lr=1e6,1e-5,1e-2"]
    runs = {rate: single.again(tmp_path / f"sweep/optim.lr={rate}") for rate in ("1e-2", "1e-5", "1e6")}
    job = Job(main, arguments, env={"FAULT": "slow:*"})
    runs["1e-5"].wait_for_step(2)
    os.kill(job.ranks[0].pid, signal.SIGTERM)
    assert "not begun" in job.wait().out
    assert [run.folder.exists() and run.result()["state"] for run in runs.values()] == [False, "stopped", "failed"]
    outcome = Job(main, arguments).wait()
    _, *rows, best = (line.split() for line in outcome.out.splitlines())
    assert [row[:3] for row in rows[:2]] == [["1", "1e-2", "finished"], ["2", "1e-5", "finished"]]
    assert (outcome.status, rows[2][:2], best[-1]) == (2, ["1e6", "failed"], str(runs["1e-2"].folder))
    assert_identical(runs["1e-2"], single.train())
    assert all(run.folder.name in (tmp_path / "sweep/report.html").read_text() for run in runs.values())
    before = contents(runs["1e-2"].folder)
    shutil.rmtree(runs["1e-5"].folder)
    runs["1e-5"].train("seed=1", "train.max_steps=1")  # a finished run, but not the one that the sweep means
    again = Job(main, [*arguments[:-1], "optim.lr=1e-5,1e-2", "seed=0"]).wait()
    _, *rows, _ = (line.split() for line in again.out.splitlines())
    assert (again.status, rows[0][:3], rows[1]) == (2, ["1", "1e-2", "finished"], ["1e-5", "refused"])
    assert contents(runs["1e-2"].folder) == before


def test_a_run_is_incomplete_if_any_of_its_validation_sets_is(tmp_path, train_set, valid_set):
    rows = [row | {"audio": str(valid_set.parent / row["audio"])} for row in read_rows(valid_set)]
    part = write_rows(tmp_path / "part.jsonl", [rows[0] | {"audio": str(tmp_path / "gone.wav")}, *rows[1:]])
    run = PlainRun(tmp_path / "sweep", train_set, f"data.valid=[{valid_set},{part}]", "train.max_steps=1")
    outcome = Job(main, ["train", "-m", *run.settings, "checkpoint.valid_set=valid,part"]).wait()
    _, *table, _ = (line.split() for line in outcome.out.splitlines())
    assert outcome.status == 1
    assert sorted(row[1:3] for row in table) == [["part", "incomplete"], ["valid", "incomplete"]]
