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

from asr_train.checkpoint.averaging import average
from asr_train.checkpoint.resume import choose_checkpoint
from asr_train.config.job import Job
from asr_train.core.terminal import size
from asr_train.data.sampling.requests import StepBatch
from asr_train.engine.memory import peak_bytes
from asr_train.engine.ranks import Ranks
from asr_train.run.folder import require_unused_names
from asr_train.run.live_report import LiveReport
from asr_train.storage.run_files import FINAL
from asr_train.storage.writing import STAGING, writing
from asr_train.training.forecast import DiskEstimator, DiskPlan, TimeEstimator, Times
from asr_train.training.loop import Trainer

logger = logging.getLogger(__name__)


class Forecast(NamedTuple):
    steps: int  # that are still to be made
    times: Times
    memory: int  # the most that a rank's device holds
    disk: DiskPlan

    def __str__(self) -> str:
        return (
            f"Steps: {self.steps:,}\n"
            f"Time: {self.times}\n"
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


def rehearse(trainer: Trainer, steps: Iterator[StepBatch], disk: DiskEstimator, report: LiveReport) -> Forecast | None:
    """Trains, validates and saves a little, or gives None if it is told to stop. All ranks must call it."""
    starting = time.time() - psutil.Process().create_time()
    ranks = trainer.engine.ranks
    logger.info("Dry run: timing a few steps, a validation and a save.")
    trainer.reporter.fall_silent()
    estimator = TimeEstimator(trainer)
    while not estimator.has_enough:
        trainer.expect_step()
        started = time.monotonic()
        if not trainer.train_step(steps):
            return None
        estimator.add_step(time.monotonic() - started)
    times = estimator.times()
    if times is None:
        return None

    started = time.monotonic()
    trainer.save()
    pauses = estimator.validations * (time.monotonic() - started)  # each validation may bring a save
    started = time.monotonic()
    trainer.writer.drain()
    if ranks.is_main:
        average(trainer.folder, [trainer.progress.position.step], trainer.writer.run.metadata, trainer.folder / FINAL)
    ending = time.monotonic() - started

    total = starting + times.total + pauses + ending + report.time_needed()
    memory = max(ranks.gather(peak_bytes(ranks.device)))
    plan = ranks.on_main(partial(disk.require, total))
    return Forecast(estimator.steps, times._replace(total=total), memory, plan)
