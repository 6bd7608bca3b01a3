"""How long a run will take: roughly, without changing anything, or closely, by really training."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from asr_train.checkpoint.averaging import average
from asr_train.core.batch import Batch
from asr_train.core.terminal import rough_time
from asr_train.data.corpus import sample_of
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import StepBatch
from asr_train.data.sampling.sampler import Sampler
from asr_train.storage.run_files import FINAL
from asr_train.training.loop import Trainer

logger = logging.getLogger(__name__)

_FORWARD_PASSES_A_STEP = 3  # a backward pass has two products for each one of the forward pass
_UNTIMED_STEPS = 2  # the first ones also take memory and choose kernels
_TIMED_SECONDS = 20
_FEWEST_TIMED = 5
_MOST_TIMED = 100
_VALIDATED_STEPS = 4  # a rehearsal validates on so many steps' audio


class Times(NamedTuple):
    """In seconds, for one of each."""

    step: float
    validation: float
    save: float = 0.0  # for which training pauses
    once: float = 0.0  # the slower first steps, the last save, and the final average

    def total(self, trainer: Trainer, step: int, validates_first: bool) -> float:
        """From `step` on. The final choice validates once more."""
        validations = trainer.intervals.validations_after(step) if trainer.validator.corpora else 0
        validating = (validations + validates_first + (validations > 1)) * self.validation + validations * self.save
        return max(trainer.intervals.total_steps - step, 0) * self.step + validating + self.once


def say_rough_time(trainer: Trainer, sampler: Sampler) -> float:
    """From forward passes without gradients. Returns the seconds, or 0 if the run is to stop.

    All ranks must call it, before the first step.
    """
    engine = trainer.engine
    batching = trainer.validator.batching
    started = time.monotonic()
    loaded = None
    with (
        trainer.stop.deferring_errors(),
        loading([sampler.typical(batching.topology)], retry_policy=batching.retry_policy) as steps,
    ):
        loaded = next(steps)
    if engine.ranks.any(loaded is None) or loaded is None:
        return 0.0
    reading = 0 if batching.workers else time.monotonic() - started
    batch = loaded.batches[0]
    for _ in range(2 if engine.ranks.device.type == "cuda" else 1):  # a GPU's first pass loads its kernels
        computing = _time_micro_batch(trainer, batch)
    step = reading + len(loaded.batches) * computing
    validation = _time_validation(trainer, batching.seconds * batching.topology.processes / 2)
    if validation is None:
        return 0.0
    total = Times(step, validation).total(trainer, 0, trainer.progress.validation_due)
    logger.info("Time: very roughly %s; --dry-run measures it", rough_time(total))
    return total


def rehearse(trainer: Trainer, steps: Iterator[StepBatch]) -> Times | None:
    """Trains, validates and saves, in a run that is then thrown away. None if it is told to stop."""
    ranks = trainer.engine.ranks
    times = []
    left = max(trainer.intervals.total_steps - trainer.progress.position.step, 1)
    is_enough = False
    while not is_enough:
        started = time.monotonic()
        trainer.expect_step()
        if not trainer.train_step(steps):
            return None
        times.append(time.monotonic() - started)
        timed = times[_UNTIMED_STEPS:]
        is_long = len(timed) >= _MOST_TIMED or (len(timed) >= _FEWEST_TIMED and sum(timed) > _TIMED_SECONDS)
        is_enough = ranks.any(is_long or len(times) >= left)
    step = sum(timed or times) / len(timed or times)
    batching = trainer.validator.batching
    validation = _time_validation(trainer, _VALIDATED_STEPS * batching.seconds * batching.topology.micro_batches)
    if validation is None:
        return None
    pause = _timed(trainer.save)
    ending = _timed(trainer.writer.drain)
    if ranks.is_main:
        steps_saved = [trainer.progress.position.step]
        metadata = trainer.writer.run.metadata
        ending += _timed(partial(average, trainer.folder, steps_saved, metadata, trainer.folder / FINAL))
    return Times(step, validation, pause, sum(times) - step * len(times) + ending)


def _time_micro_batch(trainer: Trainer, batch: Batch) -> float:
    engine = trainer.engine
    objective = trainer.objective
    untouched = objective.state_dict()
    started = time.monotonic()
    (prepared,) = objective.prepare(engine.evaluating, [batch])
    preparing = time.monotonic() - started
    with engine.evaluating() as forward:
        forward_pass = _timed(partial(forward, lambda model, placed: objective.losses(model, placed, prepared), batch))
    objective.load_state_dict(untouched)  # what has been sampled belongs to no step
    return preparing + _FORWARD_PASSES_A_STEP * forward_pass


def _time_validation(trainer: Trainer, most_seconds: float) -> float | None:
    """Of all sets, from about that much of their audio."""
    whole = trainer.validator.corpora
    seconds = sum(corpus.seconds for corpus in whole)
    if not seconds:
        return 0.0
    parts = [sample_of(corpus, most_seconds * corpus.seconds / seconds) for corpus in whole]
    started = time.monotonic()
    if trainer.validation(replace(trainer.validator, corpora=parts)) is None:
        return None
    return (time.monotonic() - started) * seconds / (sum(part.seconds for part in parts) or seconds)


def _timed(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic() - started
