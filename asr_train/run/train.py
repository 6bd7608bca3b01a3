"""Sees a training run through, from its config to its model."""

import errno
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch

from asr_train.checkpoint import layout
from asr_train.core.errors import UserError, some
from asr_train.core.files import set_aside
from asr_train.core.logs import mute_shared_warnings
from asr_train.data.requests import StepBatch
from asr_train.engine import launch
from asr_train.engine.base import EngineSetup
from asr_train.engine.choose import check_engine, create_engine
from asr_train.engine.precision import choose_precision
from asr_train.engine.process import configured_kernels, restoring_process_state
from asr_train.engine.ranks import Ranks
from asr_train.engine.trackers import check_trackers
from asr_train.run.assemble import assemble
from asr_train.run.config import RunConfig, check_run
from asr_train.run.folder import claim, write_results
from asr_train.run.job import Job
from asr_train.run.prepare import prepare
from asr_train.training.loop import Trainer
from asr_train.training.stopping import StopRequest
from asr_train.training.watchdog import PeerFailed, Watchdog

logger = logging.getLogger(__name__)


class TrainingResult(NamedTuple):
    finished: bool  # false if the run was stopped, and can be resumed
    step: int  # the last one done, which is saved
    model: Path | None  # the run's final/, once it has finished


class Caller(NamedTuple):
    """What only the program around a run can decide."""

    # Is called once there is something to save. From then on, that program's signals should go to the request.
    forward_signals: Callable[[StopRequest], object]
    abort: Callable[[StopRequest], None]  # is called from another thread if this or another rank hangs or has failed


def train(job: Job, caller: Caller) -> TrainingResult:
    config, folder = job.config, Path(job.config.output_dir)
    stop = StopRequest(config.train.max_minutes)
    mute_shared_warnings(launch.launched_rank(), True)
    check_run(config)
    with restoring_process_state(), configured_kernels(config), ExitStack() as stack:
        setup, ranks = _start_ranks(config)
        checkpoint = claim(folder, config.resume, ranks, stack)
        watchdog = stack.enter_context(closing(Watchdog(folder, ranks.rank, lambda: caller.abort(stop))))
        _log_kept_settings(job)
        try:
            run = prepare(config, setup, checkpoint, ranks)  # without a deadline: indexing or labelling may take hours
            watchdog.expect("start-up", config.train.startup_timeout_seconds, "train.startup_timeout_seconds")
            engine = create_engine(run.model, setup, ranks)
            trainer, steps = assemble(job, run, engine, checkpoint, stop, watchdog, stack)
            mute_shared_warnings(ranks.rank, False)
            caller.forward_signals(stop)
            return _see_through(trainer, steps)
        except Exception as error:
            # Before anything is closed, so that the others hear of the cause before they lose the connection.
            cause = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
            if (earlier := watchdog.report_failure(cause)) and not isinstance(error, UserError):
                raise PeerFailed(earlier) from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise UserError(f"Cannot write to {folder}: {error.strerror}. Free some space, then resume.") from error
            raise


def _start_ranks(config: RunConfig) -> tuple[EngineSetup, Ranks]:
    cpu, limits, schedule = launch.wants_cpu(config), config.train, config.schedule
    precision = choose_precision(config, torch.device("cpu" if cpu else "cuda"))
    launch.take_over_from_launcher(config, precision, limits.accum_grad)
    setup = EngineSetup(
        config, precision, limits.grad_clip, limits.accum_grad, schedule.name, schedule.warmup_steps, limits.max_steps
    )
    ranks = Ranks(cpu, needs_group=config.is_sharding)
    check_engine(setup, ranks)
    check_trackers(limits.trackers)
    return setup, ranks


def _log_kept_settings(job: Job) -> None:
    if kept := [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in job.kept.items()]:
        logger.info("The run keeps these of its own settings; name one to change it: %s", some(kept, 20))


def _see_through(trainer: Trainer, steps: Iterator[StepBatch]) -> TrainingResult:
    ranks, final = trainer.engine.ranks, trainer.folder / layout.FINAL
    if ranks.is_main and not trainer.finished and final.exists():
        logger.info("The run goes on, so its earlier result is now %s.", set_aside(final, "earlier"))
    complete, step = trainer.run(steps), trainer.progress.position.step
    trainer.reporter.bar.close()
    reason = next(filter(None, ranks.gather(trainer.stop.reason)), None)
    trainer.expect_average()
    if not complete:
        logger.info("Stopped by %s and saved at step %d. The same command resumes.", reason, step)
    elif ranks.is_main:
        write_results(trainer)
    ranks.barrier()
    return TrainingResult(complete, step, final if complete else None)
