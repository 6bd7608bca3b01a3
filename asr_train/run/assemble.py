"""Puts a prepared run's parts together into a trainer, and restores them from a checkpoint."""

import logging
import math
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import set_aside_later
from asr_train.checkpoint.states import Stateful, TensorState, restore_states
from asr_train.checkpoint.writer import CheckpointWriter, RunRecord
from asr_train.config.job import LIMITS, Job
from asr_train.config.schema import RunConfig
from asr_train.config.stored import as_yaml, write_run_files
from asr_train.core.schema import flatten
from asr_train.data.listing import manifest_lines
from asr_train.data.loading.evaluation import Batching
from asr_train.data.loading.loader import loading
from asr_train.data.loading.parallel import usable_cores
from asr_train.data.sampling.requests import StepBatch, StepRequest, Topology
from asr_train.data.sampling.sampler import Position
from asr_train.engine.base import Engine
from asr_train.engine.states import OptimizerTensors, WeightTensors
from asr_train.engine.trackers import start_trackers
from asr_train.models.store.folder import write_description
from asr_train.models.store.weights import read_safetensors
from asr_train.optim.schedule import Schedule
from asr_train.run.disk import Disk
from asr_train.run.finishing import set_aside_outdated
from asr_train.run.live_report import LiveReport
from asr_train.run.prepare import Prepared
from asr_train.storage import block_cache
from asr_train.storage.run_files import MEASURED, METRICS, saved_steps
from asr_train.storage.writing import copy_aside, replace_text, set_aside
from asr_train.training.history import ValidationHistory
from asr_train.training.intervals import Intervals
from asr_train.training.loop import Trainer
from asr_train.training.memory import choose_accumulation
from asr_train.training.monitoring.advice import Advice
from asr_train.training.monitoring.metrics import MetricsWriter
from asr_train.training.monitoring.reporter import Reporter
from asr_train.training.monitoring.watchdog import Watchdog
from asr_train.training.progress import Progress, ValidationScores
from asr_train.training.skips import SkipTracker
from asr_train.training.stopping import StopRequest
from asr_train.training.validation import Validator

logger = logging.getLogger(__name__)

_MOST_IDLE = 0.05  # the share of micro-batches that may be empty without a warning
_MOST_IMBALANCE = 1.3


class Assembled(NamedTuple):
    trainer: Trainer
    steps: Iterator[StepBatch]
    disk: Disk


def assemble(
    job: Job,
    run: Prepared,
    engine: Engine,
    checkpoint: Path | None,
    stop: StopRequest,
    watchdog: Watchdog,
    report: LiveReport,
    stack: ExitStack,
) -> Assembled:
    """`stack` closes what the parts hold open."""
    config = job.config
    ranks = engine.ranks
    folder = Path(job.config.output_dir)
    topology = _topology(config, run, engine)
    on_gpu = ranks.device.type == "cuda"
    workers = config.data.workers(on_gpu)
    progress = Progress(validation_due=_validates_first(config, run))
    scores = ValidationScores()
    history = ValidationHistory(asdict(config.decoding) | {"lm": bool(config.decoding.lm)})
    advice = Advice()
    intervals = _intervals(config, run)
    optimizer_tensors = OptimizerTensors(engine)
    tensors: dict[str, TensorState] = {
        layout.MODEL: WeightTensors(engine, set(run.metadata.left_out)),
        layout.OPTIMIZER: optimizer_tensors,
    }
    states: dict[str, Stateful] = {
        "progress": progress,
        layout.SCORES: scores,
        "optimizer": engine.optimizer,
        "objective": run.objective,
        "start": history,
        "advice": advice,
    }
    if engine.scaler:
        states["loss_scale"] = engine.scaler
    if checkpoint:  # the weights were loaded before the engine took the model
        optimizer_tensors.restore(read_safetensors(checkpoint / layout.OPTIMIZER))
        restore_states(checkpoint, states)
        _go_on_from(checkpoint, folder, progress, scores)
    real_folder = Path(job.rehearses or folder)
    describe = partial(write_description, model=run.model, metadata=run.metadata)
    disk = Disk(
        config.checkpoint, tensors, describe, intervals, progress.position.step, bool(run.valid), real_folder, folder
    )
    ranks.on_main(disk.require)
    if ranks.is_main:
        _make_way(job, checkpoint, progress)
    _log_engine(config, engine, topology, workers, bool(run.valid))
    _warn_of_idle_ranks(config, run, topology)
    _warn_of_uneven_nodes(config, run, topology)

    schedule = Schedule(config.schedule, config.optim.lr, intervals.total_steps)
    _log_pace(intervals, config, bool(run.valid))
    if checkpoint:
        _warn_of_a_moved_schedule(job, schedule, progress.position.step)
    elif config.checkpoint.final in ("average", "best") and not run.valid:
        logger.warning("checkpoint.final has no effect without validation data: final/ will have the last weights.")
    metrics = _start_run_files(job, run, progress) if ranks.is_main else None
    names = [corpus.name for corpus in run.sampler.corpora]
    reporter = stack.enter_context(
        closing(Reporter(metrics, names, progress.position.step, intervals.total_steps, report.refresh))
    )
    record = RunRecord(folder, as_yaml(config), run.model, run.metadata, run.identity)
    batching = Batching(config.data.step_seconds / topology.micro_batches, topology, workers, on_gpu, run.retry_policy)
    trainer = Trainer(
        folder=folder,
        config=config.train,
        saving=config.checkpoint,
        schedule=schedule,
        intervals=intervals,
        corpora=len(names),
        engine=engine,
        objective=run.objective,
        validator=Validator(
            engine,
            run.objective,
            run.valid,
            run.sampler.text_encoder,
            run.transcriber,
            batching,
            config.checkpoint.valid_set,
        ),
        skips=SkipTracker(
            progress, ranks, run.sampler, reporter, config.data.max_skipped_share, config.train.max_nonfinite_steps
        ),
        writer=stack.enter_context(closing(CheckpointWriter(record, config.checkpoint, ranks, tensors, states))),
        reporter=reporter,
        stop=stop,
        watchdog=watchdog,
        progress=progress,
        scores=scores,
        history=history,
        advice=advice,
    )
    start = replace(progress.position)
    requests = _within_limits(run.sampler.requests(start, topology), config, start)
    steps = loading(requests, workers, run.augmenter, on_gpu, config.data.keep_audio_mb * 1e6, run.retry_policy)
    return Assembled(trainer, stack.enter_context(steps), disk)


def _topology(config: RunConfig, run: Prepared, engine: Engine) -> Topology:
    topology = Topology(engine.ranks.rank, engine.ranks.count, nodes=_nodes(run, engine))
    accumulation = config.train.accum_grad
    if accumulation == "auto":
        untouched = run.objective.state_dict()
        accumulation = choose_accumulation(engine, run.objective, run.sampler, topology, run.retry_policy)
        run.objective.load_state_dict(untouched)  # what the probe has sampled belongs to no step
    return replace(topology, accumulation=accumulation)


def _nodes(run: Prepared, engine: Engine) -> tuple[int, ...]:
    """Ranks are on one node if they share a cache of audio."""
    if not any(corpus.index.meta["is_remote"] for corpus in run.sampler.corpora):
        return ()
    caches = engine.ranks.gather((socket.gethostname(), str(block_cache.folder())))
    distinct = list(dict.fromkeys(caches))
    if len(distinct) > 1:
        return tuple(map(distinct.index, caches))
    return ()


def _within_limits(requests: Iterator[StepRequest], config: RunConfig, start: Position) -> Iterator[StepRequest]:
    """So that no audio is fetched for steps that will not be taken."""
    epoch = start.epoch
    for request in requests:
        if request.step > (config.train.max_steps or math.inf) or epoch >= (config.train.epoch_limit or math.inf):
            return
        epoch += request.ends_epoch
        yield request


def _go_on_from(checkpoint: Path, folder: Path, progress: Progress, scores: ValidationScores) -> None:
    position = progress.position
    if not layout.is_of(folder, checkpoint):  # that run's other checkpoints cannot be averaged here
        scores.by_step = {step: score for step, score in scores.by_step.items() if step == position.step}
    logger.info("Resuming from %s, %d steps into epoch %d.", checkpoint, position.step_in_epoch, position.epoch)


def _make_way(job: Job, checkpoint: Path | None, progress: Progress) -> None:
    """Sets aside what the run is about to replace: a result, later checkpoints, and a log that it does not continue."""
    folder = Path(job.config.output_dir)
    step = progress.position.step
    is_own = checkpoint is not None and layout.is_of(folder, checkpoint)
    is_done = progress.has_reached_the_end(job.config.train) and not progress.validation_due
    set_aside_outdated(job, is_at_its_end=is_own and is_done and saved_steps(folder)[-1] == step)
    goes_back = set_aside_later(folder, step)
    log = folder / METRICS
    if log.exists() and log.stat().st_size and (goes_back or not is_own):
        logger.info("The earlier log is now %s.", copy_aside(log, "earlier") if is_own else set_aside(log))


def _validates_first(config: RunConfig, run: Prepared) -> bool:
    if config.train.validate_first == "auto":
        is_loaded_whole = bool(config.init_from.path) and not config.init_from.excludes
        return bool(run.valid) and (is_loaded_whole or run.model.is_wholly_pretrained)
    return config.train.validate_first


def _intervals(config: RunConfig, run: Prepared) -> Intervals:
    epochs = config.train.epoch_limit
    epoch_steps = len(run.sampler.plan(0))
    total = int(min(config.train.max_steps or math.inf, run.sampler.steps_in(epochs) if epochs else math.inf))
    valid_steps = min(sum(corpus.seconds for corpus in run.valid) / config.data.step_seconds, total)
    return Intervals.of(config.train, total, epoch_steps, valid_steps)


def _log_pace(intervals: Intervals, config: RunConfig, validates: bool) -> None:
    plan = f"{intervals.total_steps:,} steps, about {intervals.epoch_steps:,} in an epoch"
    plan += f", with a warm-up of {config.schedule.warmup(intervals.total_steps):,}"
    when = f"every {intervals.validate_interval:,} steps" if intervals.validate_interval else "after each epoch"
    updates = config.optim.name, config.optim.lr, config.schedule.name
    logger.info("Plan: %s%s", plan, f" and a validation {when}" if validates else "")
    logger.info("Optimizer: %s, with a peak rate of %g and the %s schedule", *updates)


def _warn_of_a_moved_schedule(job: Job, schedule: Schedule, step: int) -> None:
    if schedule.config.follows_the_length and any(key in LIMITS for key in job.changed) and step < schedule.total_steps:
        logger.warning(
            "The learning rate follows the run's length, so the new limit may change it. Step %d has %.2e, and the "
            "warm-up ends at step %d.",
            *(step + 1, schedule.rate(step + 1), schedule.config.warmup(schedule.total_steps)),
        )


def _start_run_files(job: Job, run: Prepared, progress: Progress) -> MetricsWriter:
    config = job.config
    folder = Path(job.config.output_dir)
    write_run_files(folder, config, job.record)
    run.measured.save(folder / MEASURED)
    for number, corpus in enumerate(run.valid, 1):
        if len(corpus) < len(corpus.index):  # no manifest of the user's has just these, for `evaluate`
            replace_text(folder / MEASURED / f"valid-{number}.jsonl", "".join(manifest_lines(corpus)))
    left_out = (problem for corpus in run.sampler.corpora for problem in corpus.skipped + corpus.filtered)
    trackers = start_trackers(config.train.trackers, config.train.tracker_project, folder, flatten(asdict(config)))
    return MetricsWriter(folder, progress, left_out, config.train.tensorboard, trackers)


def _log_engine(config: RunConfig, engine: Engine, topology: Topology, workers: int, validates: bool) -> None:
    device = engine.ranks.device
    threads = torch.get_num_threads()
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU with {threads} thread(s)"
    logger.info("Engine: %s, on %d x %s, with %d loader workers", engine.name, topology.processes, where, workers)
    logger.info("Precision: %s", engine.describe())
    logger.info("Step: %g s of audio in %d micro-batch(es)", config.data.step_seconds, topology.micro_batches)
    if engine.ranks.on_demand.gatherings:
        logger.info("Without gradients, weights are gathered a block at a time (shard_inference).")
    elif config.shard_inference is True:
        logger.warning("shard_inference=true has no effect: it needs several ranks, and sharded or frozen weights.")
    if device.type == "cpu" and topology.processes * threads == 1 < usable_cores():
        logger.info("Only one core is used. OMP_NUM_THREADS=%d would use all.", usable_cores())
    kept = config.checkpoint.keep_nbest_models
    averaged = config.checkpoint.avg_nbest_model
    if validates and averaged > kept:
        logger.warning("checkpoint.keep_nbest_models=%d, so no more are averaged, not %d.", kept, averaged)


def _warn_of_idle_ranks(config: RunConfig, run: Prepared, topology: Topology) -> None:
    """The step's size is part of the result, so it is never raised to suit the machine."""
    starts, ends = run.sampler.plan(0).bounds.T
    clips = ends - starts
    parts = topology.micro_batches
    idle = float((parts - clips).clip(0).mean()) / parts
    if idle > _MOST_IDLE:
        enough = math.ceil(config.data.step_seconds * 2 * parts / clips.mean())
        logger.warning(
            "Steps have too few clips for %d micro-batches, so %.0f%% of those are empty. data.step_seconds=%d would "
            "give each about two clips, in a new run; or use fewer processes or less accumulation.",
            parts,
            100 * idle,
            enough,
        )


def _warn_of_uneven_nodes(config: RunConfig, run: Prepared, topology: Topology) -> None:
    if topology.nodes and (imbalance := run.sampler.imbalance(topology)) > _MOST_IMBALANCE:
        logger.warning(
            "Each of the %d nodes fetches its own share of the audio, and in a step the busiest has %.1f times its "
            "share of the work. Steps with more clips would even that out in a new run, as may a data.shard_window "
            "above %d.",
            *(len(set(topology.nodes)), imbalance, config.data.shard_window),
        )
