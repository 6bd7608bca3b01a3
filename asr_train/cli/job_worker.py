"""A process that Python's `train` starts. It gets a function's name, the job's file and a folder for outcomes."""

import pickle
import sys
from pathlib import Path

from asr_train.cli.main import guarded
from asr_train.cli.training import run_job
from asr_train.config.job import Job
from asr_train.engine.launch import launched_rank
from asr_train.run import train as running
from asr_train.storage.files import read_json


def work(function: str, job_file: Path, outcomes: Path) -> None:
    def report(**outcome: object) -> None:
        (outcomes / f"rank-{launched_rank()}").write_bytes(pickle.dumps(outcome))

    job = Job.from_json(read_json(job_file))
    report(result=run_job(job, getattr(running, function), note_mistake=lambda error: report(mistake=str(error))))


if __name__ == "__main__":
    guarded(lambda: work(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
