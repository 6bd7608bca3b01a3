"""Fitting a step into memory: beforehand by a probe, and afterwards by redoing it in smaller parts."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, some
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import Topology
from asr_train.data.sampling.sampler import Sampler
from asr_train.engine.base import Engine
from asr_train.engine.memory import free_bytes, is_out_of_memory, release
from asr_train.engine.ranks import around_calls
from asr_train.objectives.contract import Objective
from asr_train.storage.retries import RetryPolicy
from asr_train.training.step import Losses

logger = logging.getLogger(__name__)

# Freed memory lies in pieces, and later epochs' batches differ a little.
_HEADROOM = 1.5
_SHORTER_CLIPS = "Cut long clips with `asr-train align`, lower data.max_seconds, or set activation_checkpointing=true"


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


def choose_accumulation(
    engine: Engine, objective: Objective, sampler: Sampler, topology: Topology, retry_policy: RetryPolicy | None = None
) -> int:
    """The fewest micro-batches, by doubling, with which the plan's largest one fits on every rank."""
    budget = (free_bytes(engine.ranks.device) - engine.gradient_bytes()) / _HEADROOM
    while True:
        with loading([sampler.heaviest(0, topology)], retry_policy=retry_policy) as steps:
            batches = next(steps).batches
        computed = objective.micro_batches(batches)
        fitting = [activation_bytes(engine, objective, batch) <= budget for batch in computed]  # on all ranks alike
        if not engine.ranks.any(not all(fitting)):
            return topology.accumulation
        if len(batches[0].rows) == 1:
            raise UserError(f"train.accum_grad=auto: even one clip does not fit in memory. {_SHORTER_CLIPS}.")
        topology = replace(topology, accumulation=2 * topology.accumulation)


def activation_bytes(engine: Engine, objective: Objective, batch: Batch) -> float:
    """The peak of a micro-batch, from what its forward pass saves for the backward pass. None of that is kept.

    Really running out is no test: a CPU's kernel kills the process, and sharded ranks would fall out of step.
    """
    (prepared,) = objective.prepare(engine.evaluating, [batch])
    saved = _SavedTensors()
    buffers = [(buffer, buffer.clone()) for buffer in engine.model.buffers()]
    with engine.evaluating() as forward, ExitStack() as stack:
        saved.pass_over(engine.model)
        for block in engine.model.blocks():
            stack.enter_context(around_calls(block, partial(saved.within, block)))
        engine.model.train(objective.training_mode)
        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.count, lambda _: torch.empty(0)):
                forward(lambda model, batch: objective.losses(model, batch, prepared), batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return math.inf
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
    return saved.peak(engine.setup.config.activation_checkpointing)


class _SavedTensors:
    def __init__(self) -> None:
        self.counted: WeakSet[torch.UntypedStorage] = WeakSet()
        self.sizes: list[int] = []
        self.by_block: list[list[int]] = []
        self.end_of_blocks = 0  # in `sizes`

    def pass_over(self, module: nn.Module) -> None:
        self.counted.update(weight.untyped_storage() for weight in module.parameters())

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.counted:
            self.counted.add(storage)
            self.sizes.append(storage.nbytes())

    @contextmanager
    def within(self, block: nn.Module) -> Iterator[None]:
        self.pass_over(block)  # a sharded block has its weights only now
        first = len(self.sizes)
        yield
        self.by_block.append(self.sizes[first:])
        self.end_of_blocks = len(self.sizes)

    def peak(self, recomputed: bool) -> int:
        """The most bytes held, with two gradients of the largest tensor, which is often a head's scores."""
        total = sum(self.sizes) + 2 * max(self.sizes, default=0)
        if recomputed:  # one block at a time is whole; the others keep their input, which is the first thing saved
            blocks = [sum(sizes[1:]) for sizes in self.by_block]
            of_heads = sum(self.sizes[self.end_of_blocks :])  # freed before the first block is computed again
            total -= sum(blocks) - max(max(blocks, default=0) - of_heads, 0)
        return total
