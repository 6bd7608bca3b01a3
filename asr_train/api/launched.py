"""Runs a training in processes of its own, and waits for it."""

import codecs
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from asr_train.api.interrupts import deferring_signals
from asr_train.config.job import Job
from asr_train.core.errors import UserError
from asr_train.core.terminal import RELAYED_TO_SCREEN, shows_progress
from asr_train.run.launcher import run_processes
from asr_train.run.train import TrainingResult
from asr_train.storage.files import read_json

_WORKER = "asr_train.cli.job_worker"


def train_in_processes(job: Job, processes: int) -> TrainingResult:
    for name in (job.config.model.family, getattr(job.config.objective, "reward", "")):
        if name.startswith("__main__:"):
            raise UserError(f"Other processes cannot import {name} from a script or notebook. Move it into a module.")
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job.as_json()))
        status = _run([_WORKER, str(job_file), scratch], processes, Path(scratch, "output"))
        outcomes = [read_json(path) for path in sorted(Path(scratch).glob("rank-*.json"))]
    mistakes = [each["mistake"] for each in outcomes if "mistake" in each]
    if mistakes:
        raise UserError(mistakes[0])
    if status or not outcomes:
        raise RuntimeError(
            f"Training failed with status {status}. The cause is above, and in {job.config.output_dir}/train.log."
        )
    return TrainingResult(
        outcomes[0]["finished"], outcomes[0]["step"], outcomes[0]["model"] and Path(outcomes[0]["model"])
    )


def _run(arguments: list[str], processes: int, output: Path) -> int:
    """Passes the output on to `sys.stderr`, which is where a notebook looks.

    It comes through a file, so that the ranks can still write, and save, if this process is killed.
    """
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment |= {RELAYED_TO_SCREEN: "1"} if shows_progress() else {}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    caught: list[signal.Signals] = []
    with output.open("wb") as file, output.open("rb") as written, deferring_signals(caught.append):

        def relay() -> None:
            text = decoder.decode(written.read())
            if text:
                print(text, end="", file=sys.stderr, flush=True)

        # In sessions of their own, they get a notebook's interrupt only from us.
        streams = {"stdout": file, "stderr": file, "start_new_session": True}
        status = run_processes(arguments, processes, caught, environment, relay, **streams)
        relay()
        return status
