"""A process that `asr_train.api.train` starts. It gets the job's file, a folder for outcomes, and its caller's ID."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from asr_train.cli.main import guarded
from asr_train.cli.train_command import run_job
from asr_train.core.files import read_json
from asr_train.engine.launch import launched_rank
from asr_train.run.job import Job


def work(job_file: Path, outcomes: Path) -> None:
    def report(**outcome: object) -> None:
        (outcomes / f"rank-{launched_rank()}.json").write_text(json.dumps(outcome))

    result = run_job(Job.from_json(read_json(job_file)), note_mistake=lambda error: report(mistake=str(error)))
    report(finished=result.finished, step=result.step, model=result.model and str(result.model))


def stop_without(caller_id: int) -> None:
    """Saves and stops once the caller is gone, rather than train on where nobody sees it."""
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(caller_id)
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    Thread(target=stop_without, args=[int(sys.argv[3])], daemon=True).start()
    guarded(lambda: work(Path(sys.argv[1]), Path(sys.argv[2])))
