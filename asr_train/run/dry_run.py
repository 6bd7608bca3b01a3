"""Rehearses a run in a folder that is then removed, and says what the real one will take."""

import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from asr_train.checkpoint.resume import choose_checkpoint
from asr_train.config.job import Job
from asr_train.core.terminal import rough_time, size
from asr_train.data.sampling.requests import StepBatch
from asr_train.engine.memory import peak_bytes
from asr_train.engine.ranks import Ranks
from asr_train.run.disk import Disk, DiskPlan
from asr_train.run.folder import require_unused_names
from asr_train.run.live_report import LiveReport
from asr_train.storage.writing import STAGING, writing
from asr_train.training.forecast import rehearse
from asr_train.training.loop import Trainer

logger = logging.getLogger(__name__)


class Forecast(NamedTuple):
    steps: int  # that are still to be made
    seconds: float
    step_seconds: float
    validation_seconds: float
    memory: int  # the most that a rank's device holds
    disk: DiskPlan

    def __str__(self) -> str:
        validation = f" and {rough_time(self.validation_seconds)} a validation" if self.validation_seconds else ""
        return (
            f"Steps: {self.steps:,}\n"
            f"Time: about {rough_time(self.seconds)}, with {rough_time(self.step_seconds)} a step{validation}\n"
            f"Memory: about {size(self.memory)} for each process\n"
            f"Disk: {self.disk}"
        )


def in_a_scratch_folder(job: Job, ranks: Ranks, stack: ExitStack) -> Job:
    """The same job in a hidden folder on the same disk, from the checkpoint that it would resume from."""
    config = job.config
    run = Path(job.config.output_dir)

    def make() -> tuple[str, Path | None]:
        with writing(f"output_dir={run}"):
            require_unused_names(run)
            checkpoint = choose_checkpoint(run, config.resume, may_set_aside=False)
            nearest = next(each for each in (run.absolute(), *run.absolute().parents) if each.exists())
            scratch = tempfile.mkdtemp(prefix=f"{STAGING}-", dir=nearest)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        return scratch, checkpoint

    scratch, checkpoint = ranks.on_main(make)
    quiet = replace(config.train, trackers=[], max_minutes=None)
    moved = replace(config, output_dir=scratch, resume=str(checkpoint or "auto"), train=quiet)
    return replace(job, config=moved, rehearses=config.output_dir)


def forecast(trainer: Trainer, steps: Iterator[StepBatch], disk: Disk, report: LiveReport) -> Forecast | None:
    """None if it is told to stop. All ranks must call it."""
    starting = time.time() - psutil.Process().create_time()
    ranks = trainer.engine.ranks
    step = trainer.progress.position.step
    validates_first = trainer.progress.validation_due
    logger.info("Dry run: timing a few steps, a validation and a save.")
    trainer.reporter.fall_silent()
    times = rehearse(trainer, steps)
    if times is None:
        return None
    seconds = starting + times.total(trainer, step, validates_first) + report.time_needed()
    memory = max(ranks.gather(peak_bytes(ranks.device)))
    plan = ranks.on_main(partial(disk.require, seconds))
    return Forecast(max(trainer.intervals.total_steps - step, 0), seconds, times.step, times.validation, memory, plan)
