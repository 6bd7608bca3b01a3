"""Trains a run, or rehearses it, from its config to its model."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from asr_train import longform
from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import require_same_run
from asr_train.checkpoint.start import StartingPoint
from asr_train.config.checks import check_run
from asr_train.config.job import Job
from asr_train.config.schema import RunConfig
from asr_train.config.settings import OF_THE_MACHINE, is_under
from asr_train.core.errors import UserError, some
from asr_train.core.logs import mute_shared_warnings
from asr_train.data.corpus import Corpus, without_kept
from asr_train.data.holdout import sample_of
from asr_train.data.index.cache import reindexing_after_an_outage
from asr_train.data.sampling.requests import StepBatch
from asr_train.engine import launch
from asr_train.engine.choose import check_engine, create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.memory import is_out_of_memory
from asr_train.engine.precision import choose_precision
from asr_train.engine.process import configured_kernels, restoring_process_state
from asr_train.engine.ranks import Ranks
from asr_train.engine.trackers import check_trackers
from asr_train.run.auto_settings import start_shares
from asr_train.run.build import Run, build_run
from asr_train.run.data import reopen_data
from asr_train.run.dry_run import Forecast, in_a_scratch_folder, rehearse
from asr_train.run.finishing import finished_step, stands_finished, write_results
from asr_train.run.folder import begin, lock, require_unused_names
from asr_train.run.live_report import LiveReport
from asr_train.run.rounds import as_one_round, earlier_jobs
from asr_train.run.trainer import create_trainer, load_steps
from asr_train.storage.run_files import FINAL
from asr_train.storage.writing import NO_SPACE, WriteError, holds_anything
from asr_train.training.forecast import DiskEstimator, TimeEstimator, state_the_time
from asr_train.training.loop import Trainer
from asr_train.training.monitoring.watchdog import PeerFailed, Watchdog
from asr_train.training.result import read_result, record_state
from asr_train.training.selection import choose_final
from asr_train.training.stopping import StopRequest

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 120


class TrainingResult(NamedTuple):
    finished: bool  # false if the run was stopped, and can be resumed
    step: int  # the last one done, which is saved
    model: Path | None  # the run's final/, once it has finished


class Caller(NamedTuple):
    """What only the program around a run can decide."""

    # Is called once there is something to save. From then on, that program's signals should go to the request.
    forward_signals: Callable[[StopRequest], object]
    abort: Callable[[StopRequest], None]  # is called from another thread if this or another rank hangs or has failed
    # Is called before that, once the run holds its folder. A KeyboardInterrupt from then on is recorded as a stop.
    interrupt_on_signals: Callable[[], object] = lambda: None


class _Session(NamedTuple):
    """A run that is ready for its next step."""

    trainer: Trainer
    steps: Iterator[StepBatch]
    disk: DiskEstimator
    report: LiveReport
    start: StartingPoint
    probe: list[Corpus]  # some model-labelled clips, which show a collapse
    start_shares: tuple[float, ...]


def train(job: Job, caller: Caller) -> TrainingResult:
    """Trains a run, after the rounds that must come before it."""
    started = time.monotonic()
    earlier = earlier_jobs(job)
    if earlier:
        require_unused_names(Path(job.config.output_dir))
    for number, each in enumerate(earlier, 1):
        logger.info(
            "Run %d of %d, in %s: its model will label the audio.", number, len(earlier) + 1, each.config.output_dir
        )
        result = _train_one(_with_the_time_left(each, started), caller)
        if not result.finished:
            return result
    return _train_one(_with_the_time_left(job, started) if earlier else job, caller)


def _with_the_time_left(job: Job, started: float) -> Job:
    limits = job.config.train
    if not limits.max_minutes:
        return job
    minutes = max(limits.max_minutes - (time.monotonic() - started) / 60, 1e-9)
    return replace(job, config=replace(job.config, train=replace(limits, max_minutes=minutes)))


def _train_one(job: Job, caller: Caller) -> TrainingResult:
    with _ranks_for(job.config) as (setup, ranks, stack):
        lock(Path(job.config.output_dir), ranks, stack)
        step = ranks.on_main(partial(finished_step, job))
        if step is not None:
            return _already_finished(job, step, ranks)
        caller.interrupt_on_signals()
        with _session(job, caller, setup, ranks, stack) as session:
            return _train_and_finalise(session)


def dry_run(job: Job, caller: Caller) -> Forecast | None:
    """Measures what a run would take, and leaves nothing in output_dir. A run that has finished gives None."""
    earlier = earlier_jobs(job)
    if earlier:
        logger.info("The labels are renewed in %d runs, of which this forecast is for one.", len(earlier) + 1)
        job = as_one_round(job)
    with _ranks_for(job.config) as (setup, ranks, stack):
        step = ranks.on_main(partial(finished_step, job))
        if step is not None:
            _already_finished(job, step, ranks)
            return None
        caller.interrupt_on_signals()
        with _session(in_a_scratch_folder(job, ranks, stack), caller, setup, ranks, stack) as session:
            forecast = rehearse(session.trainer, session.steps, session.disk, session.report)
            reason, error = _why_stopped(session.trainer.stop, ranks)
            if error:
                raise error
            if forecast is None:
                raise UserError(f"The dry run was stopped by {reason}.")
            return forecast


@contextmanager
def _ranks_for(config: RunConfig) -> Iterator[tuple[EngineSetup, Ranks, ExitStack]]:
    mute_shared_warnings(launch.launched_rank(), True)
    check_run(config)
    with restoring_process_state(), configured_kernels(config), ExitStack() as stack:
        setup, ranks = _start_ranks(config)
        yield setup, ranks, stack


@contextmanager
def _session(job: Job, caller: Caller, setup: EngineSetup, ranks: Ranks, stack: ExitStack) -> Iterator[_Session]:
    """Builds the run and its trainer. A failure, here or within the block, is made known to the other ranks."""
    config = job.config
    folder = Path(job.config.output_dir)
    stop = StopRequest(config.train.max_minutes)
    checkpoint = begin(folder, config.resume, ranks, stack)
    watchdog = stack.enter_context(closing(Watchdog(folder, ranks.rank, lambda: caller.abort(stop))))
    _log_kept_settings(job)
    report = LiveReport(folder, config.train.report and ranks.is_main)
    is_training = False

    def while_waiting() -> None:
        watchdog.excuse_all()
        if is_training:
            stop.break_off_if_asked()

    try:
        with _explaining_the_machines_limits(folder):
            # Without a deadline: indexing or labelling may take hours.
            run = build_run(config, setup, checkpoint, ranks, while_waiting)
            config = run.config
            job = job.with_chosen_values(config)
            setup = replace(setup, config=config)
            if not job.rehearses:
                _find_breaks(config, run, setup, checkpoint, ranks)
            watchdog.expect("start-up", config.train.startup_timeout_seconds, "train.startup_timeout_seconds")
            stack.enter_context(reindexing_after_an_outage([corpus.index for corpus in run.sampler.corpora]))
            engine = create_engine(run.model, setup, ranks)
            trainer, disk = create_trainer(job, run, engine, checkpoint, stop, watchdog, report, stack)
            steps = stack.enter_context(load_steps(config, run, trainer))
            mute_shared_warnings(ranks.rank, False)
            caller.forward_signals(stop)
            is_training = True
            yield _Session(trainer, steps, disk, report, run.start, _probe(run), start_shares(run.sampler.corpora))
    except PeerFailed:
        raise
    except Exception as error:
        # Before anything is closed, so that the others hear of the cause before they lose the connection.
        earlier = watchdog.report_failure(_described(error))
        if earlier and not isinstance(error, UserError):
            raise PeerFailed(earlier) from error
        raise
    finally:
        if is_training and sys.exception() and not job.rehearses:
            report.write_failed()


def _probe(run: Run) -> list[Corpus]:
    labelled = [corpus for corpus in without_kept(run.sampler.corpora) if corpus.is_model_labelled]
    return [sample_of(corpus, _PROBE_SECONDS) for corpus in labelled[:1]]


def _find_breaks(config: RunConfig, run: Run, setup: EngineSetup, checkpoint: Path | None, ranks: Ranks) -> None:
    settings = longform.BreakSettings(
        data=config.data,
        max_steps=config.train.max_steps,
        setup=setup,
        retry_policy=run.retry_policy,
        folder=Path(config.output_dir),
        resumed_from=layout.run_of(checkpoint) if checkpoint else None,
    )
    longform.find_breaks(run.sampler, run.start, ranks, settings)


@contextmanager
def _explaining_the_machines_limits(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno in NO_SPACE:
            raise WriteError(folder, error) from error
        if is_out_of_memory(error):
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UserError(
                f"Out of memory: {cause}. Choose a smaller model or data.step_seconds, or a "
                "higher train.accum_grad; fsdp=full divides a model among processes."
            ) from error
        raise


def _described(error: Exception) -> str:
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])


def _already_finished(job: Job, step: int, ranks: Ranks) -> TrainingResult:
    config = job.config
    folder = Path(job.config.output_dir)
    last = layout.checkpoint_path(folder, step)
    if not layout.damage(last, layout.META):
        require_same_run(last, config.identity(), apart_from=[f"model.{key}" for key in config.model.source_keys])
        reopen_data(config, last, ranks)  # new data must not pass for trained on
    logger.info(
        "The run in %s has already finished, at step %d, so nothing is changed. To train on, raise %s. "
        "To start anew, choose another output_dir.",
        folder,
        step,
        "train.max_steps" if step == config.train.max_steps else "its limit, such as train.max_epoch",
    )
    unused = [key for key in job.changed if not is_under(key, OF_THE_MACHINE)]
    if unused:
        logger.warning("The new value of %s has no effect, and is not stored.", some(unused))
    return TrainingResult(True, step, folder / FINAL)


def _start_ranks(config: RunConfig) -> tuple[EngineSetup, Ranks]:
    cpu = launch.wants_cpu(config)
    limits = config.train
    schedule = config.schedule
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
    kept = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in job.kept.items()]
    if kept:
        logger.info("The run keeps these of its own settings; name one to change it: %s", some(kept, 20))


def _why_stopped(stop: StopRequest, ranks: Ranks) -> tuple[str | None, Exception | None]:
    """The reason of the first rank that has one, and what this rank must raise if any has had an error."""
    own_error = _described(stop.error) if stop.error else None
    by_rank = ranks.gather((stop.reason, own_error))
    for rank, (reason, error) in enumerate(by_rank):
        if error and rank == ranks.rank:
            return reason, stop.error
        if error:
            return reason, PeerFailed(f"Rank {rank}: {error}")
    return next((reason for reason, _ in by_rank if reason), None), None


def _train_and_finalise(session: _Session) -> TrainingResult:
    trainer, steps, disk, report, start, probe, shares = session
    ranks = trainer.engine.ranks
    folder = trainer.folder
    stop = trainer.stop
    has_final, has_result = ranks.on_main(lambda: (holds_anything(folder / FINAL), stands_finished(folder)))
    if trainer.finished:  # what is left cannot be done in parts, so a time limit would break it off in every start
        stop.lift_time_limit()
    after_step = None
    if trainer.config.estimate_time and trainer.progress.position.step == 0:
        after_step = partial(state_the_time, TimeEstimator(trainer), disk)
    complete = trainer.run(steps, after_step)
    step = trainer.progress.position.step
    choice = None
    trainer.reporter.bar.close()
    trainer.writer.free_buffers()
    if complete and not has_result and not ranks.any(stop.error is not None):
        choice = choose_final(trainer, start, probe, shares)
        complete = choice is not None
    reason, error = _why_stopped(stop, ranks)
    trainer.expect_average()
    if error:
        logger.info("Stopped by an error and saved at step %d.", step)
        report.write_failed()
        ranks.barrier()  # a launcher ends all ranks when one leaves
        raise error
    if not complete:
        logger.info("Stopped by %s and saved at step %d. The same command resumes.", reason, step)
        if ranks.is_main:
            record_state(folder, "stopped", step, reason)
            report.write_last(read_result(folder))
    elif ranks.is_main:
        write_results(trainer, choice, has_final, report)
    ranks.barrier()
    return TrainingResult(complete, step, folder / FINAL if complete else None)
