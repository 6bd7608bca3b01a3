"""One process, or DDP: every rank holds the whole model."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.errors import UserError
from asr_train.engine.base import Engine
from asr_train.engine.config import QUANTISED
from asr_train.engine.precision import DTYPES
from asr_train.engine.quantised import cast_once, quantise
from asr_train.engine.wrapper import move_buffers
from asr_train.models.deferred import Fetch, place

# A bucket is reduced while the backward pass goes on, so only the last one is waited for.
_FEWEST_BUCKETS = 4
_SMALLEST_BUCKET_MB = 1
_LARGEST_BUCKET_MB = 25


@dataclass
class _DdpSettings(DistributedDataParallelKwargs):
    bucket_cap_mb_list: list[float] | None = None  # without it, DDP starts with one bucket for all gradients


class ReplicatedEngine(Engine):
    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if last:
            return nullcontext()
        return self.accelerator.no_sync(self.wrapped)

    def span(self, name: str) -> range:
        return range(self.shapes[name].numel())

    def part(self, name: str, state: str | None = None) -> Tensor:
        if name in self._given:  # checkpoints hold the values that the run was given
            return self._given[name]().flatten().float()
        master = self.masters.get(name, self.weights[name])
        if state:
            return self.optimizer.elementwise.state[master][state].flatten()
        return master.detach().flatten()

    def refresh(self, names: Collection[str]) -> None:
        for name in self.in_half.intersection(names):
            self.weights[name].data.copy_(self.masters[name].data)

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        config = self.setup.config
        frozen = config.frozen_dtype or "fp32"
        if frozen in QUANTISED:  # which is only for linear layers
            frozen = self.setup.precision
        return DTYPES[config.weights_dtype or "fp32"], DTYPES[frozen]

    def _wrap(self, weights_dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
        self.name = "DDP" if self.ranks.count > 1 else "one process"
        self.can_redo_step = self.ranks.count == 1
        narrowed = self._narrow_frozen_layers()
        # A value that was asked for stays mapped, in case its checkpoint is removed.
        self._given = {name: cache(narrowed[each]) for name, each in self.model.weights().items() if each in narrowed}
        for weight in self.model.parameters():
            if weight not in narrowed:
                place(weight, self.ranks.device, torch.float32 if weight.requires_grad else frozen_dtype)
        move_buffers(self.model, self.ranks.device)
        self.weights = self.model.weights()
        self.masters: dict[str, Tensor] = {name: self.weights[name] for name in self.trainable}
        self.in_half = set() if weights_dtype == torch.float32 else set(self.trainable)
        for name in self.in_half:
            self.masters[name] = self.weights[name].data.requires_grad_()
            self.weights[name].data = self.weights[name].data.to(weights_dtype)
        self.model.hold_whole_weights()
        megabytes = sum(self.weights[name].nbytes for name in self.trainable) / 2**20
        bucket = min(max(megabytes / _FEWEST_BUCKETS, _SMALLEST_BUCKET_MB), _LARGEST_BUCKET_MB)
        ddp = _DdpSettings(broadcast_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb_list=[bucket])
        self.accelerator = Accelerator(cpu=self.ranks.device.type == "cpu")
        self.accelerator.ddp_handler = ddp  # its argument for that takes no subclass
        self.wrapped = self.root  # one process needs no wrapper
        if self.ranks.count > 1:
            self.wrapped = self.accelerator.prepare(self.root)
            # DDP regroups its buckets after the first step. On three or more ranks that changes the order of
            # summation, so the first step after a resume would differ from an unbroken run's in its last bits.
            private_apis.keep_ddp_buckets(self.wrapped)
        self.optimizer.bind(self.masters)
        self._create_optimizer_state()

    def _narrow_frozen_layers(self) -> dict[Tensor, Fetch]:
        """Places those that are held in fewer bits than checkpoints have, and returns their former values."""
        kind = self.setup.config.frozen_dtype
        if kind is None and self.setup.precision != "fp32":
            return cast_once(self.model, self.root.compute_dtype, self.ranks.device)
        if kind not in QUANTISED:
            return {}
        originals = quantise(self.model, kind, self.root.compute_dtype, self.ranks.device)
        if not originals:
            raise UserError(f"frozen_dtype={kind} finds no frozen linear layer. Set model.lora.rank, such as 16.")
        return originals

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss * self.scale)

    def _update(self) -> float:
        for name in self.in_half:
            weight = self.weights[name]
            master = self.masters[name]
            master.grad = None if weight.grad is None else weight.grad.float()
            weight.grad = None
        norm = self._unscale_and_clip(self.masters.values())
        if math.isfinite(norm):
            self.optimizer.elementwise.step()
            self.refresh(self.trainable)
        self.optimizer.elementwise.zero_grad()
        return norm

    def _unsharded(self, units: list[nn.Module]) -> AbstractContextManager[Any]:
        return nullcontext()
