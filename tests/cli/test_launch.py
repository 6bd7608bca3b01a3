"""The real launchers and installation, in fresh interpreters."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig
import termios

import psutil
import pytest

from asr_train.cli.main import _idle_cores, main, train_main
from asr_train.engine.launch import free_port
from tests.support.harness import CHECKOUT, Job, PlainRun, Run, assert_identical, finish, program

LOOPBACK = ("--main_process_ip", "127.0.0.1", "--main_process_port")


@pytest.mark.slow
def test_two_nodes_equal_one_node_with_two_ranks(tmp_path, train_set, valid_set):
    settings = (f"data.valid={valid_set}", "train.max_steps=4")
    nodes, port = Run(tmp_path / "nodes", train_set, *settings), free_port()
    launcher = ("accelerate", "launch", "--config_file", "egs/cluster/several_nodes.yaml", *LOOPBACK, port)
    sizes = ("--num_machines", 2, "--num_processes", 2)
    started = [program(*launcher, *sizes, "--machine_rank", node, "train.py", *nodes.settings) for node in (0, 1)]
    first, second = (finish(process).succeeded() for process in started)
    assert "DDP, on 2 x CPU" in first.err
    assert "step 1/4" in first.err
    assert "step 1/4" not in second.err
    assert_identical(nodes, Run(tmp_path / "ranks", train_set, *settings).train(processes=2))


@pytest.mark.skipif(sys.platform != "linux", reason="the launcher's terminal is found through /proc")
@pytest.mark.slow
def test_the_bar_shows_on_a_terminal_through_the_launcher(tmp_path, train_set):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    launcher = (sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", str(CHECKOUT / "train.py"))
    subprocess.run(
        [*launcher, *PlainRun(tmp_path, train_set, "train.max_steps=2").settings], stderr=terminal, check=True
    )
    os.write(terminal, b"the end")
    shown = b""
    while b"the end" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"| 2/2" in shown
    assert b"step 1/2" not in shown


@pytest.mark.slow
def test_a_launcher_that_starts_fewer_processes_than_asked_is_caught(tmp_path, train_set):
    launcher = ("accelerate", "launch", "--cpu", "--num_processes", 2, "train.py")
    outcome = finish(program(*launcher, *PlainRun(tmp_path, train_set).settings))
    assert outcome.status != 0
    assert "2 processes were asked for, but the launcher started 1" in outcome.err


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("ACCELERATE_MIXED_PRECISION", "bf16", "--mixed_precision to bf16, but the config has fp32"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "train.accum_grad"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "deepspeed=zero2"),
        ("ACCELERATE_USE_FSDP", "true", "fsdp=full"),
    ],
)
def test_launcher_settings_may_not_contradict_the_config(tmp_path, train_set, variable, value, words):
    Job(train_main, PlainRun(tmp_path, train_set).settings, env={variable: value}).wait().refused(words)


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues(tmp_path, train_set):
    """Slurm's two commands are stood in for; the script, the launcher and the trainer are real."""
    tools, run = tmp_path / "bin", PlainRun(tmp_path / "run", train_set, "train.max_steps=1000")
    tools.mkdir()
    (tools / "srun").write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec "$@"\n')
    (tools / "scontrol").write_text('#!/bin/sh\n[ "$1" = show ] && echo 127.0.0.1 || echo "scontrol $*"\n')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_GPUS_ON_NODE": "2"}
    slurm |= {"SLURM_JOB_NODELIST": "here", "MASTER_PORT": str(free_port()), "FAULT": "slow:*"}
    slurm["PATH"] = os.pathsep.join([str(tools), sysconfig.get_path("scripts"), os.environ["PATH"]])
    job = program("bash", "egs/cluster/train.sbatch", *run.settings, env=slurm)
    run.wait_for_step(2)
    os.kill(job.pid, signal.SIGUSR1)
    assert "scontrol requeue 7" in finish(job).out
    assert run.steps() == run.column("step")[-1:]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package_trains_from_another_folder(tmp_path, train_set, source):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", (sys.executable, "-m", "pip", "--quiet")
    for name in ("asr_train", "conf"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    alone = ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        finish(program(*pip, "wheel", *alone, "--wheel-dir", tmp_path, copy)).succeeded()
        (package,) = tmp_path.glob("*.whl")
    else:
        commit = "git init -q . && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        finish(program("sh", "-c", commit, cwd=copy)).succeeded()
        package = f"git+file://{copy}"
    finish(program(*pip, "install", *alone, "--target", site, package)).succeeded()
    (site / "asr_train" / "conf" / "exp" / "tiny.yaml").rename(site / "asr_train" / "conf" / "exp" / "installed.yaml")
    arguments = ("-m", "asr_train", "+exp=installed", f"data.train={train_set}", "train.max_steps=1")
    outcome = finish(program(sys.executable, *arguments, cwd=tmp_path, env={"PYTHONPATH": str(site)})).succeeded()
    assert outcome.out == "Model: exp/installed/final\n"
    assert any((tmp_path / "exp" / "installed" / "tensorboard").iterdir())


def test_idle_cores_that_the_process_may_not_use_do_not_count(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: [0, 100, 50, 0])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2}, raising=False)
    assert _idle_cores() == 0.5


def test_a_missing_model_is_refused_once_and_not_by_each_rank(tmp_path, valid_set):
    outcome = Job(main, ["evaluate", str(tmp_path), str(valid_set), "--processes", "2"]).wait()
    assert outcome.status == 2
    assert outcome.err.count("holds no model") == 1
