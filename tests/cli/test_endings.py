"""Every end that can be caught saves first, and looks the same from outside for any number of processes."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from asr_train.cli.main import main, train_main
from asr_train.core.signals import STOP_SIGNALS
from asr_train.engine.launch import free_port
from tests.support.harness import CHECKOUT, Job, PlainRun, Run, assert_identical, finish, program


@pytest.fixture(scope="module")
def settings(valid_set):
    return f"data.valid={valid_set}", "train.max_steps=12", "train.validate_interval=4"


@pytest.fixture(scope="module")
def unbroken(once, train_set, settings):
    return once("endings-unbroken", lambda folder: Run(folder, train_set, *settings).train())


def launched(run, processes, fault="slow:*"):
    """Through our own launcher."""
    return Job(main, ["train", "--processes", str(processes), *run.settings], env={"FAULT": fault})


def assert_all_end(processes):
    deadline = time.monotonic() + 60
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)


def assert_stopped(run, cause):
    assert run.result() == {"state": "stopped", "step": run.column("step")[-1], "cause": cause}
    assert run.steps()[-1] == run.result()["step"]


def test_every_stop_signal_saves(tmp_path, unbroken):
    run = unbroken.again(tmp_path, "data.num_workers=1")
    for step, number in zip((1, 2, 3, 5, 6, 7, 9), STOP_SIGNALS, strict=True):
        assert run.train(fault=f"{number.name}:{step}").steps()[-1] == step
        assert_stopped(run, number.name)
    assert_identical(run.train(), unbroken)


def train_under_nohup(arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    train_main(arguments)


def test_nohup_is_respected(tmp_path, unbroken):
    assert_identical(unbroken.again(tmp_path).train(fault="SIGHUP:2", entry=train_under_nohup), unbroken)


def train_and_lose(arguments):
    """The reader of a pipe, or a terminal, is gone from the start."""
    kind, *descriptors = os.environ["FAULT"].split()
    reader, writer = os.pipe() if kind == "pipe" else pty.openpty()
    os.close(reader)
    for descriptor in descriptors:
        os.dup2(writer, int(descriptor))
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    train_main(arguments)


def test_a_closed_pipe_saves_and_stops(tmp_path, unbroken):
    run = unbroken.again(tmp_path).train(fault="pipe 1 2", entry=train_and_lose)
    assert_stopped(run, "a closed pipe")
    assert_identical(run.train(fault="pipe 1", entry=train_and_lose), unbroken)


def test_a_disowned_run_outlives_its_terminal(tmp_path, unbroken):
    assert_identical(unbroken.again(tmp_path).train(fault="terminal 1 2", entry=train_and_lose), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "state", "steps"),
    [("--processes 2 2>&1 | grep -m 1 'step 1/'", "stopped", 1000), (">&- 2>&-", "finished", 2)],
)
def test_in_a_shell(tmp_path, train_set, ending, state, steps):
    run = PlainRun(tmp_path, train_set, f"train.max_steps={steps}")
    script = f'set -o pipefail; asr-train train "$@" {ending}'
    finish(program("bash", "-c", script, "bash", *run.settings, env={"FAULT": "slow:*"})).succeeded()
    assert (run.result()["state"], run.steps()[-1]) == (state, run.column("step")[-1])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_our_launcher_alone(tmp_path, train_set, number):
    run = PlainRun(tmp_path, train_set, "train.max_steps=1000", "data.num_workers=1")
    job = launched(run, 2)
    run.wait_for_step(2)
    started = psutil.Process(job.ranks[0].pid).children(recursive=True)
    os.kill(job.ranks[0].pid, number)
    assert_all_end(started)
    assert (len(started), job.wait().status) == (4, -number if number == signal.SIGKILL else 0)
    assert_stopped(run, "SIGTERM" if number == signal.SIGKILL else number.name)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [["--num_processes=1"], ["--multi_gpu", "--num_processes=2"]])
def test_accelerates_launcher_leaves_no_orphan(tmp_path, train_set, ranks):
    run = PlainRun(tmp_path, train_set, "train.max_steps=1000")
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *ranks,
        *address,
        CHECKOUT / "train.py",
        *run.settings,
    ]
    with subprocess.Popen(command, env=os.environ | {"FAULT": "slow:*"}) as launcher:
        run.wait_for_step(2)
        started = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGUSR1)
    assert_all_end(started)
    assert (run.result()["state"], run.steps()) == ("stopped", run.column("step")[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "setting", "status"),
    [("raise:2:LAST", "seed=0", 1), ("", "model.freeze=[nothing]", 2), ("shell:2:0", "seed=0", 128 + signal.SIGKILL)],
)
def test_the_status_and_cause_do_not_depend_on_the_number_of_processes(
    tmp_path, train_set, monkeypatch, fault, setting, status
):
    monkeypatch.setenv("FAULT_COMMAND", "kill -KILL $PPID")
    for processes in (1, 2):
        run = PlainRun(tmp_path / str(processes), train_set, setting)
        outcome = launched(run, processes, fault.replace("LAST", str(processes - 1))).wait()
        assert (128 - outcome.status if outcome.status < 0 else outcome.status) == status
        if "raise" in fault:
            assert "ZeroDivisionError: the first cause" in outcome.err
            assert "ZeroDivisionError: the first cause" in run.result()["cause"]
            assert outcome.err.count("Traceback") == 1
    assert run.result()["state"] == "failed"


def train_and_signal_while_indexing(arguments):
    sys.addaudithook(
        lambda event, details: (
            event == "open" and str(details[0]).endswith(".wav") and signal.raise_signal(signal.SIGTERM)
        )
    )
    train_main(arguments)


def test_a_signal_during_the_start_is_a_stop(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "data.reindex=true")
    assert run.attempt(entry=train_and_signal_while_indexing).status == 128 + signal.SIGTERM
    assert run.result() == {"state": "stopped", "step": 0, "cause": "SIGTERM"}


def test_a_suspension_is_not_a_hang(tmp_path, unbroken):
    run = unbroken.again(tmp_path)
    pause = "kill -STOP $PPID; sleep 5; kill -CONT $PPID; sleep 0.6"
    assert_identical(run.train("train.step_timeout_seconds=4", fault="shell:2", shell=pause), unbroken)


def train_with_an_error(arguments):
    from asr_train.data.loading.loader import _Reader
    from asr_train.objectives.contract import Objective
    from asr_train.training.monitoring.metrics import MetricsWriter

    def failing(owner, name, is_due):
        working = getattr(owner, name)
        setattr(owner, name, lambda self, first, *rest: 1 / 0 if is_due(first) else working(self, first, *rest))

    match os.environ["FAULT"], os.environ.get("RANK"):
        case "loader", "1":
            failing(_Reader, "read", lambda request: request.step == 4)
        case "tracker", "0":
            failing(MetricsWriter, "_track", lambda row: row["step"] == 3)
        case "events", "0":
            failing(MetricsWriter, "note", lambda event: True)
        case "scoring", "1":
            failing(Objective, "judge", lambda pairs: True)
    train_main(arguments)


@pytest.fixture(scope="module")
def on_two_ranks(once, unbroken):
    return once("endings-two-ranks", lambda folder: unbroken.again(folder).train(processes=2))


@pytest.mark.parametrize(
    ("fault", "saved"), [("loader", 3), ("tracker", 3), ("events", 4), ("scoring", 4), ("raise:valid:0", 4)]
)
def test_an_error_outside_the_step_saves_first(tmp_path, on_two_ranks, fault, saved):
    run = on_two_ranks.again(tmp_path)
    outcome = run.attempt(processes=2, fault=fault, entry=train_with_an_error)
    assert (outcome.statuses, outcome.err.count("Traceback"), run.steps()) == ([1, 1], 1, [saved]), outcome.err
    assert (run.result()["state"], run.result()["step"]) == ("failed", saved)
    assert "ZeroDivisionError" in run.result()["cause"]
    assert_identical(run.train(processes=2), on_two_ranks)
