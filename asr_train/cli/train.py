"""Wires a run together and sees it through."""

import logging
import math
import os
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.averaging import average, best_whole_steps
from asr_train.checkpoint.resume import choose_checkpoint, set_aside_later
from asr_train.checkpoint.writer import CheckpointWriter, RunRecord
from asr_train.cli import console
from asr_train.cli.compose import as_yaml
from asr_train.cli.prepare import Prepared, prepare
from asr_train.config import RunConfig, check_run
from asr_train.core.errors import UserError
from asr_train.core.files import locked, read_json, set_aside
from asr_train.core.schema import build, flatten
from asr_train.data.loader import loading
from asr_train.data.parallel import usable_cores
from asr_train.data.sampler import Split
from asr_train.engine import launch
from asr_train.engine.base import Engine, EngineSetup
from asr_train.engine.choose import check_engine, create_engine
from asr_train.engine.memory import keep_freed_memory
from asr_train.engine.precision import choose_precision, configure_kernels
from asr_train.engine.ranks import Ranks
from asr_train.engine.trackers import check_trackers, start_trackers
from asr_train.models.weights import read_safetensors
from asr_train.report.run_log import read_run
from asr_train.training.accounts import Accounts
from asr_train.training.interrupts import StopRequests
from asr_train.training.journal import Journal
from asr_train.training.loop import Trainer
from asr_train.training.memory import choose_accumulation
from asr_train.training.reporter import Reporter
from asr_train.training.state import RunState
from asr_train.training.validation import Validator
from asr_train.training.watchdog import PeerFailed, Watchdog

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    console.mute_shared_warnings(launch.launched_rank(), True)
    check_run(config)
    cpu = launch.wants_cpu(config)
    precision = choose_precision(config, torch.device("cpu" if cpu else "cuda"))
    launch.take_over_from_launcher(config, precision, config.train.accum_grad)
    configure_kernels(config)
    keep_freed_memory()
    limits, schedule = config.train, config.schedule
    setup = EngineSetup(
        config, precision, limits.grad_clip, limits.accum_grad, schedule.name, schedule.warmup_steps, limits.max_steps
    )
    ranks = Ranks(cpu, needs_group=config.deepspeed.enabled or config.fsdp.enabled)
    check_engine(setup, ranks)
    check_trackers(limits.trackers)
    folder = Path(config.output_dir)
    with ExitStack() as stack:
        checkpoint = _claim(folder, config.resume, ranks, stack)
        watchdog = stack.enter_context(closing(Watchdog(folder / "failure.txt", ranks.rank)))
        with ExitStack() as resources:
            try:
                _run(setup, config, checkpoint, ranks, watchdog, resources)
            except Exception as error:
                # Before anything is closed, so that the others hear of the cause before they lose the connection.
                cause = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
                if (earlier := watchdog.report_failure(cause)) and not isinstance(error, UserError):
                    raise PeerFailed(earlier) from error
                raise
    ranks.close()


def _claim(folder: Path, resume: str, ranks: Ranks, stack: ExitStack) -> Path | None:
    """Locks the run folder, and returns the checkpoint to resume from."""
    outcome: Path | UserError | None = None
    if ranks.is_main:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock", wait=False))
            (folder / "failure.txt").unlink(missing_ok=True)
            console.log_to_file(folder / "train.log", 0)
            outcome = choose_checkpoint(folder, resume)
        except BlockingIOError:
            outcome = UserError(f"Another job is writing to {folder}. Stop it, or choose another output_dir.")
        except OSError as error:
            outcome = UserError(f"output_dir: cannot write to {folder}: {error.strerror}.")
        except UserError as error:
            outcome = error
    outcome = ranks.from_main(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    if ranks.any(not (folder / ".lock").exists()):
        raise UserError(f"output_dir={folder} must be one folder that all machines share.")
    if not ranks.is_main:
        console.log_to_file(folder / "train.log", ranks.rank)
    return outcome


def _run(
    setup: EngineSetup, config: RunConfig, checkpoint: Path | None, ranks: Ranks, watchdog: Watchdog, stack: ExitStack
) -> None:
    folder, limits = Path(config.output_dir), config.train
    run = prepare(config, setup, checkpoint, ranks)  # not under the watchdog: indexing or labelling may take hours
    watchdog.expect("start-up", limits.startup_timeout_seconds, "train.startup_timeout_seconds")
    engine, objective = create_engine(run.model, setup, ranks), run.objective
    state = _restore(engine, checkpoint, folder) if checkpoint else RunState(validation_due=limits.validate_first)
    split = Split(ranks.rank, ranks.count, 1 if limits.accum_grad == "auto" else limits.accum_grad)
    if limits.accum_grad == "auto":
        split = replace(split, accumulation=choose_accumulation(engine, objective, run.sampler, split))
    objective.load_state_dict(state.objective)  # after the probe, whose samples are not a step's
    workers = _workers(config, ranks)
    _log_engine(config, engine, split, workers, bool(run.valid))
    console.mute_shared_warnings(ranks.rank, False)

    record = RunRecord(folder, as_yaml(config), run.card, run.identity)
    reporter = stack.enter_context(closing(_reporter(config, record, run, state, ranks)))
    batch_seconds = config.data.step_seconds / (split.processes * split.accumulation)
    trainer = Trainer(
        config=limits,
        schedule=config.schedule,
        accounts=Accounts(
            state, ranks, run.sampler, reporter, config.data.max_skipped_share, limits.max_nonfinite_steps
        ),
        engine=engine,
        objective=objective,
        validator=Validator(engine, objective, run.valid, run.sampler.encoder, run.transcriber, batch_seconds, workers),
        writer=stack.enter_context(closing(CheckpointWriter(engine, record, config.checkpoint))),
        reporter=reporter,
        stop=stack.enter_context(closing(StopRequests(limits.max_minutes))),
        watchdog=watchdog,
        state=state,
    )
    if ranks.is_main and not trainer.finished and (folder / layout.FINAL).exists():
        logger.info("The run goes on, so its earlier result is now %s.", set_aside(folder / layout.FINAL, "earlier"))
    requests = run.sampler.requests(replace(state.position), split)
    with loading(
        requests, workers, run.augmenter, ranks.device.type == "cuda", config.data.keep_audio_mb * 1e6
    ) as works:
        complete = trainer.run(works)
    reporter.bar.close()
    reason = next(filter(None, ranks.gather(trainer.stop.reason)), None)
    if not complete:
        logger.info("Stopped by %s and saved at step %d. The same command resumes.", reason, state.position.step)
    elif ranks.is_main:
        _finish(config, trainer)
    ranks.barrier()


def _restore(engine: Engine, checkpoint: Path, folder: Path) -> RunState:
    state = build(RunState, read_json(checkpoint / layout.STATE))
    engine.restore_optimizer(read_safetensors(checkpoint / layout.OPTIMIZER), state.optimizer_steps)
    if engine.scaler:
        engine.scaler.restore(state.loss_scale)
    position = state.position
    if engine.ranks.is_main:
        set_aside_later(folder, position.step)
    if checkpoint.resolve().parent != (folder / layout.CHECKPOINTS).resolve():
        state.scores = {step: score for step, score in state.scores.items() if int(step) == position.step}
    logger.info("Resuming from %s, %d steps into epoch %d.", checkpoint, position.step_in_epoch, position.epoch)
    return state


def _workers(config: RunConfig, ranks: Ranks) -> int:
    if config.data.num_workers != "auto":
        return config.data.num_workers
    spare = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return 0 if ranks.device.type == "cpu" else min(max(spare, 1), 8)


def _log_engine(config: RunConfig, engine: Engine, split: Split, workers: int, validates: bool) -> None:
    device, threads = engine.ranks.device, torch.get_num_threads()
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU with {threads} thread(s)"
    logger.info("Engine: %s, on %d x %s, with %d loader workers", engine.name, split.processes, where, workers)
    logger.info("Precision: %s", engine.describe())
    hands = split.processes * split.accumulation
    logger.info("Step: %g s of audio in %d micro-batch(es)", config.data.step_seconds, hands)
    if device.type == "cpu" and split.processes * threads == 1 < usable_cores():
        logger.info("Only one core is used. OMP_NUM_THREADS=%d would use all.", usable_cores())
    kept, averaged = config.checkpoint.keep_nbest_models, config.checkpoint.avg_nbest_model
    if validates and averaged > kept:
        logger.warning("checkpoint.keep_nbest_models=%d, so no more are averaged, not %d.", kept, averaged)


def _reporter(config: RunConfig, record: RunRecord, run: Prepared, state: RunState, ranks: Ranks) -> Reporter:
    limits, corpora, journal = config.train, run.sampler.corpora, None
    by_epochs = run.sampler.steps_in(limits.epoch_limit) if limits.epoch_limit else math.inf
    total_steps = int(min(limits.max_steps or math.inf, by_epochs))
    if ranks.is_main:
        (record.folder / layout.CONFIG).write_text(record.config_yaml, encoding="utf-8")
        left_out = (problem for corpus in corpora for problem in corpus.skipped + corpus.filtered)
        trackers = start_trackers(limits.trackers, limits.tracker_project, record.folder, flatten(asdict(config)))
        journal = Journal(record.folder, state, left_out, limits.tensorboard, trackers)
    return Reporter(journal, [corpus.name for corpus in corpora], state.position.step, total_steps)


def _finish(config: RunConfig, trainer: Trainer) -> None:
    state, folder = trainer.state, Path(config.output_dir)
    if state.validations_since_best >= (config.train.early_stopping_patience or math.inf):
        logger.info("Stopped early: %d validations brought no better score.", state.validations_since_best)
    if state.skipped_steps or state.skipped_utterances:
        logger.warning("Skipped in training: %d steps, %d utterances.", state.skipped_steps, state.skipped_utterances)
    trainer.writer.prune(state.scores_by_step)
    steps = best_whole_steps(folder, state.scores_by_step, config.checkpoint.avg_nbest_model)
    average(folder, steps, trainer.writer.run.card, folder / layout.FINAL)
    logger.info("Finished at step %d. Averaged %d checkpoint(s), of steps %s.", state.position.step, len(steps), steps)
    if config.train.report:
        from asr_train.report.page import render  # slow to import

        (folder / "report.html").write_text(render([read_run(config.output_dir)]), encoding="utf-8")
        logger.info("Report: %s", folder / "report.html")
    print(f"Model: {folder / layout.FINAL}")
