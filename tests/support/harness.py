"""Runs real ranks quickly, by forking them from a server that has already imported torch."""

import contextlib
import copy
import io
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from asr_train.cli.main import main, train_main
from asr_train.config.job import Command, training_job
from asr_train.engine.launch import free_port
from asr_train.models.store.weights import read_safetensors
from tests.support.corpora import read_rows
from tests.support.faulty import make_the_conformer_faulty

CHECKOUT = Path(__file__).parents[2]
TIMINGS = ("seconds", "data_wait_seconds", "audio_seconds_per_second", "peak_memory_bytes")
_SHRUNKEN = [
    "model.width=32",
    "model.feed_forward=32",
    "model.kernel=5",
    "model.subsampling_channels=4",
    "model.mel_bins=16",
    "model.specaugment.frequency_width=2",
    "model.specaugment.time_width=4",
    "data.step_seconds=3.5",
    "schedule=inverse_sqrt",  # whose rates stay as they were when a run is extended
    "schedule.warmup_steps=3",
    "train.log_interval=1",
    "train.tensorboard=false",
    "train.report=false",
    "train.validate_interval=null",
    "train.validate_first=false",
    "text.style=given",
    "train.estimate_time=false",
    "device=cpu",
]
# Plain subsampling, CTC, AdamW and dropout, as a class of the user's own.
SMALL = ["+exp=tiny", "model.family=tests.support.faulty:Faulty", "optim=adamw", *_SHRUNKEN]
# The default model and optimizer, which are not named here so that they stay those of conf/config.yaml.
SMALL_DEFAULT = [
    *_SHRUNKEN,
    "model.layers=2",
    "model.heads=2",
    "model.transducer.width=32",
    "model.transducer.warmup_steps=8",  # so that a short run reaches the pruned loss
    "model.ctc_weight=0.2",
    "model.specaugment.frequency_warp=1",
]
STREAMING = (
    *("model.transducer.width=32", "model.transducer.warmup_steps=8", "model.transducer.prune_range=3"),
    *("model.ctc_weight=0.5", "model.streaming=true", "model.chunks.shortest_ms=40", "model.chunks.left_ms=400"),
)

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    statuses: list
    out: str
    err: str

    @property
    def status(self):
        return max(self.statuses, key=abs)

    def succeeded(self):
        assert self.status == 0, self.err[-6000:]
        return self

    def refused(self, word, *more_words):
        """The words must show that this is the refusal that was expected."""
        assert self.status == 2, self.err[-6000:]
        assert "Traceback" not in self.err
        for each in (word, *more_words):
            assert str(each) in self.err, self.err[-3000:]
        return self


class Job:
    def __init__(self, function, *arguments, processes=1, env=None):
        self.logs = tempfile.TemporaryDirectory()
        shared = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1"}
        shared["MASTER_PORT"] = free_port()
        self.ranks = []
        for rank in range(processes):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            variables = {key: str(value) for key, value in {**os.environ, **own, **(env or {})}.items()}
            self.ranks.append(_SERVER.Process(target=_rank, args=(function, arguments, variables, self.logs.name)))
            self.ranks[-1].start()

    def wait(self, seconds=180):
        deadline = time.monotonic() + seconds
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        statuses = [rank.exitcode for rank in self.ranks]
        for rank in self.ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)  # with its loader workers
        with self.logs:
            out, err = (Path(self.logs.name, name).read_text() for name in ("out", "err"))
        assert None not in statuses, f"still running after {seconds} s:\n{err[-6000:]}"
        return Outcome(statuses, out, err)


def _rank(function, arguments, variables, logs):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if os.environ.get("FAULT"):
        make_the_conformer_faulty()
    function(*arguments)


class PlainRun:
    """A run folder, and the settings that all of its commands share."""

    base = SMALL

    def __init__(self, folder, data, *settings):
        self.folder = Path(folder)
        self.settings = [*self.base, f"output_dir={folder}", f"data.train={data}", *settings]

    def again(self, folder, *settings):
        """The same settings in another folder."""
        other = copy.copy(self)
        other.folder, other.settings = Path(folder), [*self.settings, f"output_dir={folder}", *settings]
        return other

    def with_model(self, *settings):
        """The same run with these settings in place of the Conformer's."""
        other = copy.copy(self)
        other.settings = [each for each in self.settings if not each.startswith("model.")]
        other.settings += settings
        return other

    def start(self, *settings, processes=1, fault="", entry=train_main, shell=""):
        """`shell` is the command of the fault `shell:STEP:RANK`."""
        return Job(
            entry, [*self.settings, *settings], processes=processes, env={"FAULT": fault, "FAULT_COMMAND": shell}
        )

    def attempt(self, *settings, **options):
        self.last = self.start(*settings, **options).wait()
        return self.last

    def train(self, *settings, **options):
        self.attempt(*settings, **options).succeeded()
        return self

    def rows(self, split=None):
        rows = [row for row in read_rows(self.folder / "metrics.jsonl") if split in (None, row["split"])]
        return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows]

    def column(self, key, split="train"):
        return [row[key] for row in self.rows(split)]

    def steps(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-" + "[0-9]" * 9))

    def checkpoint(self, step=None):
        return self.folder / "checkpoints" / f"step-{step or self.steps()[-1]:09d}"

    def weights(self, step=None):
        return tensors(self.checkpoint(step) / "model")

    def final(self):
        return tensors(self.folder / "final")

    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def wait_for_step(self, step, seconds=120):
        deadline, metrics = time.monotonic() + seconds, self.folder / "metrics.jsonl"
        while not (metrics.exists() and f'"step": {step},' in metrics.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.02)


class Run(PlainRun):
    """A shrunken run of what users get: deep subsampling, a transducer beside CTC, Muon and deferred weights."""

    base = SMALL_DEFAULT


def tensors(folder):
    """A folder's weights, under our names."""
    found = {name: tensor.clone() for name, tensor in read_safetensors(folder).items()}
    assert found
    return found


def contents(folder):
    """Every file's bytes and time, and every folder."""
    return {
        str(path.relative_to(folder)): path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def counts(result):
    """What a validation row and the result of `evaluate` have in common."""
    keys = ("wer", "cer", "substitutions", "deletions", "insertions", "words", "utterances", "missing")
    return {key: result[key] for key in keys}


def assert_identical(run, reference):
    assert run.rows() == reference.rows()
    torch.testing.assert_close(run.weights(), reference.weights(), rtol=0, atol=0)
    torch.testing.assert_close(run.final(), reference.final(), rtol=0, atol=0)


def command(*arguments):
    """`asr-train ARGUMENTS` in this process."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
    return Outcome([status], out.getvalue(), err.getvalue())


def program(*arguments, cwd=CHECKOUT, env=None):
    """Starts a program with this Python's scripts on the path."""
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([str(each) for each in arguments], cwd=cwd, env=variables, start_new_session=True, **pipes)


def finish(process, seconds=240):
    try:
        out, err = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    return Outcome([process.returncode], out, err)


def compose_config(overrides, config_dir=None):
    """The config of a new run."""
    return training_job(Command([*overrides, "resume=never"], config_dir)).config


def train_with_small_files(most_bytes, arguments):
    """As on a full disk."""
    sys.dont_write_bytecode = True  # or a module that is imported now would leave half a file
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    train_main(arguments)
