"""Runs a training in processes of its own, through Accelerate's launcher, and waits for it."""

import codecs
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from asr_train.api.interrupts import deferring_signals
from asr_train.core.errors import UserError
from asr_train.core.files import read_json
from asr_train.core.terminal import RELAYED_TO_SCREEN, shows_progress
from asr_train.engine.launch import launcher_command
from asr_train.run.job import Job
from asr_train.run.train import TrainingResult

_WORKER = "asr_train.cli.job_worker"


def train_in_processes(job: Job, processes: int) -> TrainingResult:
    for name in (job.config.model.family, getattr(job.config.objective, "reward", "")):
        if name.startswith("__main__:"):
            raise UserError(f"Other processes cannot import {name} from a script or notebook. Move it into a module.")
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job.as_json()))
        arguments = [str(job_file), scratch, str(os.getpid())]
        alone = [sys.executable, "-m", _WORKER, *arguments]
        command = launcher_command(_WORKER, arguments, processes) if processes > 1 else alone
        status = _run(command, processes > 1, Path(scratch, "output"))
        outcomes = [read_json(path) for path in sorted(Path(scratch).glob("rank-*.json"))]
    if mistakes := [each["mistake"] for each in outcomes if "mistake" in each]:
        raise UserError(mistakes[0])
    if status or not outcomes:
        raise RuntimeError(
            f"Training failed with status {status}. The cause is above, and in {job.config.output_dir}/train.log."
        )
    return TrainingResult(
        outcomes[0]["finished"], outcomes[0]["step"], outcomes[0]["model"] and Path(outcomes[0]["model"])
    )


def _run(command: list[str], is_launcher: bool, output: Path) -> int:
    """Passes the output on to `sys.stderr`, which is where a notebook looks.

    It comes through a file, so that the ranks can still write, and save, if this process is killed.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment |= {RELAYED_TO_SCREEN: "1"} if shows_progress() else {}
    # In a session of its own, the launcher does not get Ctrl-C, after which it would give the ranks only 30 s to save.
    with output.open("wb") as file:
        child = psutil.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)

    def ask_to_stop(caught: signal.Signals) -> None:
        with suppress(psutil.NoSuchProcess):
            for rank in (is_launcher and child.children()) or [child]:
                rank.send_signal(caught)

    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with child, output.open("rb") as written, deferring_signals(ask_to_stop):
        try:
            running = True
            while running:
                time.sleep(0.1)
                running = child.poll() is None
                if text := decoder.decode(written.read()):
                    print(text, end="", file=sys.stderr, flush=True)
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                for process in (*child.children(recursive=True), child):
                    process.kill()
            raise
        return int(child.wait())
