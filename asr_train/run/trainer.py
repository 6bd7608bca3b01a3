"""Makes the trainer of a built run on its engine, and restores its states from a checkpoint."""

import logging
import math
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import set_aside_later
from asr_train.checkpoint.states import Stateful, TensorState, restore_states
from asr_train.checkpoint.writer import CheckpointWriter, RunRecord
from asr_train.config.job import LIMITS, Job
from asr_train.config.schema import RunConfig
from asr_train.config.stored import as_yaml, write_run_files
from asr_train.core.errors import UserError
from asr_train.core.schema import flatten
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.evaluation import Batching
from asr_train.data.loading.loader import loading
from asr_train.data.loading.workers import usable_cores
from asr_train.data.sampling.requests import StepBatch, StepRequest, Topology
from asr_train.data.sampling.sampler import Position
from asr_train.engine.base import Engine
from asr_train.engine.states import OptimizerTensors, WeightTensors
from asr_train.engine.trackers import start_trackers
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.store.weights import read_safetensors
from asr_train.optim.schedule import Schedule
from asr_train.run.build import Run
from asr_train.run.finishing import set_aside_outdated
from asr_train.run.live_report import LiveReport
from asr_train.storage import block_cache
from asr_train.storage.run_files import MEASURED, METRICS, saved_steps
from asr_train.storage.writing import copy_aside, set_aside
from asr_train.training.forecast import DiskEstimator
from asr_train.training.loop import Trainer
from asr_train.training.memory import choose_accumulation
from asr_train.training.monitoring.advice import Advice
from asr_train.training.monitoring.metrics import MetricsWriter
from asr_train.training.monitoring.reporter import Reporter
from asr_train.training.monitoring.watchdog import Watchdog
from asr_train.training.progress import Intervals, Progress, ValidationScores
from asr_train.training.skips import SkipTracker
from asr_train.training.stopping import StopRequest
from asr_train.training.validation import ValidationHistory, Validator

logger = logging.getLogger(__name__)

_MOST_IDLE = 0.05  # the share of micro-batches that may be empty without a warning
_MOST_IMBALANCE = 1.3
_FROZEN_OUTPUTS_MB = 1000


def create_trainer(
    job: Job,
    run: Run,
    engine: Engine,
    checkpoint: Path | None,
    stop: StopRequest,
    watchdog: Watchdog,
    report: LiveReport,
    stack: ExitStack,
) -> tuple[Trainer, DiskEstimator]:
    """Makes the trainer, and starts the run's files once the disk is known to have room. `stack` closes them."""
    config = job.config
    ranks = engine.ranks
    folder = Path(config.output_dir)
    valid = run.data.valid
    _keep_frozen_outputs(config, engine)
    batching = _batching(config, run, engine)
    intervals = _intervals(config, run)
    schedule = Schedule(config.schedule, float(config.optim.lr), intervals.total_steps)

    progress = Progress(validation_due=_validates_first(config, run))
    if progress.validation_due and not checkpoint:
        run.start.record()  # it is a candidate for final/
    scores = ValidationScores()
    history = ValidationHistory(asdict(config.decoding) | {"lm": bool(config.decoding.lm)})
    advice = Advice()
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
    writer = stack.enter_context(closing(_create_writer(config, run, engine, states)))
    if checkpoint:
        _restore(checkpoint, engine, writer, progress, scores)
        _keep_within_the_epoch(progress.position, run)
        _warn_of_a_moved_schedule(job, schedule, progress.position.step)

    step = progress.position.step
    disk = DiskEstimator(writer, engine.shapes, intervals, step, bool(valid), Path(job.rehearses or folder))
    ranks.on_main(disk.require)
    _log_engine(config, engine, batching, bool(valid))
    _warn_of_idle_ranks(config, run, batching.topology)
    _warn_of_uneven_nodes(config, run, batching.topology)
    _log_plan(config, intervals, bool(valid))
    metrics = None
    if ranks.is_main:
        _make_way(job, progress, is_own_checkpoint=writer.last_saved is not None)
        metrics = _start_run_files(job, run, progress)
    ranks.barrier()  # no rank may find a result or a checkpoint that is being set aside

    names = [corpus.name for corpus in run.sampler.corpora]
    reporter = stack.enter_context(closing(Reporter(metrics, names, step, intervals.total_steps, report.refresh)))
    validator = Validator(
        engine=engine,
        objective=run.objective,
        corpora=run.valid,
        given={corpus.name: corpus.index for corpus in valid},
        text_encoder=run.sampler.text_encoder,
        transcriber=run.transcriber,
        batching=batching,
        ranking_set=config.checkpoint.valid_set,
        metric=config.checkpoint.metric,
    )
    skips = SkipTracker(
        progress, ranks, run.sampler, reporter, config.data.max_skipped_share, config.train.max_nonfinite_steps
    )
    trainer = Trainer(
        folder=folder,
        config=config.train,
        saving=config.checkpoint,
        schedule=schedule,
        intervals=intervals,
        corpora=len(names),
        engine=engine,
        objective=run.objective,
        validator=validator,
        skips=skips,
        writer=writer,
        reporter=reporter,
        stop=stop,
        watchdog=watchdog,
        progress=progress,
        scores=scores,
        history=history,
        advice=advice,
    )
    return trainer, disk


def load_steps(config: RunConfig, run: Run, trainer: Trainer) -> AbstractContextManager[Iterator[StepBatch]]:
    """Loads the steps that are still to be made."""
    batching = trainer.validator.batching
    start = replace(trainer.progress.position)
    requests = _within_limits(run.sampler.requests(start, batching.topology), config, start)
    on_gpu = trainer.engine.ranks.device.type == "cuda"
    keep_bytes = config.data.keep_audio_mb * 1e6
    return loading(
        requests, batching.workers, run.data.augmenter, on_gpu, keep_bytes, run.retry_policy, run.model.featuriser()
    )


def _create_writer(config: RunConfig, run: Run, engine: Engine, states: dict[str, Stateful]) -> CheckpointWriter:
    identity = config.identity() | {"fingerprint": run.fingerprint | run.start.fingerprint}
    record = RunRecord(Path(config.output_dir), as_yaml(config), run.model, run.metadata, identity)
    tensors: dict[str, TensorState] = {
        layout.MODEL: WeightTensors(engine, set(run.metadata.left_out)),
        layout.OPTIMIZER: OptimizerTensors(engine),
    }
    return CheckpointWriter(record, config.checkpoint, engine.ranks, tensors, states)


def _restore(
    checkpoint: Path, engine: Engine, writer: CheckpointWriter, progress: Progress, scores: ValidationScores
) -> None:
    """Restores all but the weights, which were loaded before the engine took the model."""
    OptimizerTensors(engine).restore(read_safetensors(checkpoint / layout.OPTIMIZER))
    restore_states(checkpoint, writer.states)
    position = progress.position
    if engine.ranks.on_main(lambda: layout.is_of(writer.run.folder, checkpoint)):
        writer.last_saved = position.step
    else:  # the other checkpoints of that run cannot be averaged here
        scores.by_step = {step: score for step, score in scores.by_step.items() if step == position.step}
    logger.info("Resuming from %s, %d steps into epoch %d.", checkpoint, position.step_in_epoch, position.epoch)


def _keep_within_the_epoch(position: Position, run: Run) -> None:
    """Goes on to the next epoch if this one has no steps left, as when the data are now read with fewer rows."""
    if position.step_in_epoch >= len(run.sampler.plan(position.epoch)):
        position.epoch += 1
        position.step_in_epoch = 0


def _keep_frozen_outputs(config: RunConfig, engine: Engine) -> None:
    """Clips then pass the frozen layers one by one, which a CPU does as fast, and a GPU does not."""
    megabytes = config.train.keep_frozen_mb
    if megabytes == "auto":
        if engine.ranks.device.type == "cpu" and not engine.shards_weights:
            engine.model.keep_frozen_outputs(FrozenOutputs(_FROZEN_OUTPUTS_MB * 1e6))
    elif megabytes and engine.shards_weights:
        raise UserError("Sharded ranks must all call the same layers, so train.keep_frozen_mb cannot act. Remove it.")
    elif megabytes:
        engine.model.keep_frozen_outputs(FrozenOutputs(megabytes * 1e6))


def _batching(config: RunConfig, run: Run, engine: Engine) -> Batching:
    ranks = engine.ranks
    topology = Topology(ranks.rank, ranks.count, nodes=_nodes(run, engine))
    accumulation = config.train.accum_grad
    if accumulation == "auto":
        untouched = run.objective.state_dict()
        accumulation = choose_accumulation(engine, run.objective, run.sampler, topology, run.retry_policy)
        run.objective.load_state_dict(untouched)  # what the probe has sampled belongs to no step
    topology = replace(topology, accumulation=accumulation)
    on_gpu = ranks.device.type == "cuda"
    seconds = config.data.step_seconds / topology.micro_batches
    return Batching(seconds, topology, config.data.workers(on_gpu), on_gpu, run.retry_policy)


def _nodes(run: Run, engine: Engine) -> tuple[int, ...]:
    """Each rank's node, if remote audio is shared out. Ranks are on one node if they share a cache of audio."""
    if not any(corpus.index.meta["is_remote"] for corpus in run.sampler.corpora):
        return ()
    caches = engine.ranks.gather((socket.gethostname(), str(block_cache.folder())))
    distinct = list(dict.fromkeys(caches))
    if len(distinct) > 1:
        return tuple(map(distinct.index, caches))
    return ()


def _within_limits(requests: Iterator[StepRequest], config: RunConfig, start: Position) -> Iterator[StepRequest]:
    """Ends the requests at the run's limits, so that no audio is fetched for steps that will not be made."""
    epoch = start.epoch
    for request in requests:
        if request.step > (config.train.max_steps or math.inf) or epoch >= (config.train.epoch_limit or math.inf):
            return
        if request.ends_epoch:
            epoch += 1
        yield request


def _make_way(job: Job, progress: Progress, is_own_checkpoint: bool) -> None:
    """Sets aside what the run is about to replace: a result, later checkpoints, and a log that it does not continue."""
    folder = Path(job.config.output_dir)
    step = progress.position.step
    is_done = progress.has_reached_the_end(job.config.train) and not progress.validation_due
    set_aside_outdated(job, is_at_its_end=is_own_checkpoint and is_done and saved_steps(folder)[-1] == step)
    goes_back = set_aside_later(folder, step)
    log = folder / METRICS
    if not (log.exists() and log.stat().st_size):
        return
    if not is_own_checkpoint:
        logger.info("The earlier log is now %s.", set_aside(log))
    elif goes_back:
        logger.info("The earlier log is now %s.", copy_aside(log, "earlier"))


def _validates_first(config: RunConfig, run: Run) -> bool:
    if config.train.validate_first == "auto":
        is_loaded_whole = bool(config.init_from.path) and not config.init_from.excludes
        return bool(run.data.valid) and (is_loaded_whole or run.model.is_wholly_pretrained)
    return config.train.validate_first


def _intervals(config: RunConfig, run: Run) -> Intervals:
    limits = []
    if config.train.max_steps:
        limits.append(config.train.max_steps)
    if config.train.epoch_limit:
        limits.append(run.sampler.steps_in(config.train.epoch_limit))
    total = int(min(limits))
    epoch_steps = len(run.sampler.plan(0))
    valid_steps = min(_validated_seconds(run) / config.data.step_seconds, total)
    return Intervals.of(config.train, total, epoch_steps, valid_steps)


def _validated_seconds(run: Run) -> float:
    """With the padding that decoding computes."""
    model = run.model
    was_training = model.training
    lengths = [corpus.index.samples[corpus.chosen].astype(np.int64) for corpus in run.data.valid]
    samples = sum(int(np.maximum(model.eval().cost(each), each).sum()) for each in lengths)
    model.train(was_training)
    return samples / SAMPLE_RATE


def _log_plan(config: RunConfig, intervals: Intervals, validates: bool) -> None:
    plan = f"{intervals.total_steps:,} steps, about {intervals.epoch_steps:,} in an epoch"
    plan += f", with a warm-up of {config.schedule.warmup(intervals.total_steps):,}"
    if validates and intervals.validate_interval:
        plan += f" and a validation every {intervals.validate_interval:,} steps"
    elif validates:
        plan += " and a validation after each epoch"
    logger.info("Plan: %s", plan)
    optim = config.optim
    logger.info("Optimizer: %s, with a peak rate of %g and the %s schedule", optim.name, optim.lr, config.schedule.name)


def _warn_of_a_moved_schedule(job: Job, schedule: Schedule, step: int) -> None:
    if schedule.config.follows_the_length and any(key in LIMITS for key in job.changed) and step < schedule.total_steps:
        logger.warning(
            "The learning rate follows the run's length, so the new limit may change it. Step %d has %.2e, and the "
            "warm-up ends at step %d.",
            step + 1,
            schedule.rate(step + 1),
            schedule.config.warmup(schedule.total_steps),
        )


def _start_run_files(job: Job, run: Run, progress: Progress) -> MetricsWriter:
    config = job.config
    folder = Path(job.config.output_dir)
    write_run_files(folder, config, job.record)
    run.data.save(folder / MEASURED)
    left_out = (problem for corpus in run.sampler.corpora for problem in corpus.skipped + corpus.filtered)
    trackers = start_trackers(config.train.trackers, config.train.tracker_project, folder, flatten(asdict(config)))
    return MetricsWriter(folder, progress, left_out, config.train.tensorboard, trackers)


def _log_engine(config: RunConfig, engine: Engine, batching: Batching, validates: bool) -> None:
    topology = batching.topology
    workers = batching.workers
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


def _warn_of_idle_ranks(config: RunConfig, run: Run, topology: Topology) -> None:
    """Warns of empty micro-batches. The step's size is part of the result, so it is not raised to suit the machine."""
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


def _warn_of_uneven_nodes(config: RunConfig, run: Run, topology: Topology) -> None:
    if not topology.nodes:
        return
    imbalance = run.sampler.imbalance(topology)
    if imbalance > _MOST_IMBALANCE:
        logger.warning(
            "Each of the %d nodes fetches its own share of the audio, and in a step the busiest has %.1f times its "
            "share of the work. Steps with more clips would even that out in a new run, as may a data.shard_window "
            "above %d.",
            len(set(topology.nodes)),
            imbalance,
            config.data.shard_window,
        )
