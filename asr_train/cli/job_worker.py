"""A process that `asr_train.api.train` starts. It gets the job's file and a folder for outcomes."""

import json
import sys
from pathlib import Path

from asr_train.cli.main import guarded
from asr_train.cli.train_command import run_job
from asr_train.config.job import Job
from asr_train.engine.launch import launched_rank
from asr_train.run.train import train
from asr_train.storage.files import read_json


def work(job_file: Path, outcomes: Path) -> None:
    def report(**outcome: object) -> None:
        (outcomes / f"rank-{launched_rank()}.json").write_text(json.dumps(outcome))

    job = Job.from_json(read_json(job_file))
    result = run_job(job, train, note_mistake=lambda error: report(mistake=str(error)))
    model = str(result.model) if result.model else None
    report(finished=result.finished, step=result.step, model=model)


if __name__ == "__main__":
    guarded(lambda: work(Path(sys.argv[1]), Path(sys.argv[2])))
