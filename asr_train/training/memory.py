"""Fitting a step into memory: beforehand by a probe, and afterwards by redoing it in smaller parts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, some
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loader import loading
from asr_train.data.requests import Topology
from asr_train.data.sampler import Sampler
from asr_train.engine.base import Engine
from asr_train.engine.memory import free_bytes, is_out_of_memory, release
from asr_train.objectives.contract import Objective
from asr_train.training.step import Losses

logger = logging.getLogger(__name__)

# The backward pass needs room beyond what the forward pass saves, and later epochs' batches differ a little.
_HEADROOM = 1.5
_SHORTER_CLIPS = "Lower data.max_seconds, or set activation_checkpointing=true"


def accumulate_within_memory(
    engine: Engine, accumulate: Callable[[Sequence[Batch]], Losses | None], batches: Sequence[Batch]
) -> Losses | None:
    while True:
        try:
            return accumulate(batches)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Out here, the error no longer keeps the failed pass's tensors alive.
        smaller = [half for batch in batches for half in batch.halves()]
        largest = max(batches, key=lambda batch: batch.waveforms.numel())
        what = f"Out of memory in step {largest.step}, at {largest.waveforms.numel() / SAMPLE_RATE:.0f} s a micro-batch"
        if not engine.can_redo_step or len(smaller) == len(batches):
            remedy = "Raise train.accum_grad" if len(smaller) > len(batches) else _SHORTER_CLIPS
            raise UserError(
                f"{what} ({some(largest.ids)}). {remedy}, then run the command again: "
                "it goes on from the last checkpoint, and no utterance is lost."
            )
        logger.warning("%s. Redoing it in %d parts; a higher train.accum_grad avoids this.", what, len(smaller))
        engine.model.zero_grad()
        release(engine.ranks.device)
        batches = smaller


def choose_accumulation(engine: Engine, objective: Objective, sampler: Sampler, topology: Topology) -> int:
    """The fewest micro-batches, by doubling, with which the plan's largest one fits on every rank."""
    gradients = 4 * sum(engine.shapes[name].numel() for name in engine.trainable)
    budget = (free_bytes(engine.ranks.device) - gradients) / _HEADROOM
    while True:
        with loading([sampler.heaviest(0, topology)]) as steps:
            batches = next(steps).batches
        fitting = [_fits(engine, objective, batch, budget) for batch in batches]  # all ranks make every call
        if not engine.ranks.any(not all(fitting)):
            return topology.accumulation
        if len(batches[0].rows) == 1:
            raise UserError(f"train.accum_grad=auto: even one clip does not fit in memory. {_SHORTER_CLIPS}.")
        topology = replace(topology, accumulation=2 * topology.accumulation)


def _fits(engine: Engine, objective: Objective, batch: Batch, budget: float) -> bool:
    """Adds up what a forward pass saves for the backward pass, and keeps none of it.

    Really running out is no test: a CPU's kernel kills the process, and sharded ranks would fall out of step.
    """
    saved = 0
    counted: WeakSet[torch.UntypedStorage] = WeakSet()

    def count(tensor: Tensor) -> None:
        nonlocal saved
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            saved += storage.nbytes()

    (prepared,) = objective.prepare(engine.evaluating, [batch])
    buffers = [(buffer, buffer.clone()) for buffer in engine.model.buffers()]
    with engine.evaluating() as forward:
        counted.update(weight.untyped_storage() for weight in engine.model.parameters())
        engine.model.train(objective.training_mode)
        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
                forward(lambda model, batch: objective.losses(model, batch, prepared), batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
    return saved <= budget
