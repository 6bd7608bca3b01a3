"""One process, or DDP: every rank holds the whole model."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from asr_train.core import private_apis
from asr_train.engine.base import Engine
from asr_train.engine.precision import DTYPES


class ReplicatedEngine(Engine):
    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.accelerator.no_sync(self.wrapped)

    def gather(self, name: str, state: str | None = None) -> Tensor:
        master = self.masters.get(name, self.weights[name])
        return self.optimizer.elementwise.state[master][state] if state else master.detach()

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        config = self.setup.config
        return DTYPES[config.weights_dtype or "fp32"], DTYPES[config.frozen_dtype or "fp32"]

    def _wrap(self, weights_dtype: torch.dtype) -> None:
        self.name = "DDP" if self.ranks.count > 1 else "one process"
        self.can_redo_step = self.ranks.count == 1
        self.root.to(self.ranks.device)
        self.masters: dict[str, Tensor] = {
            name: each for name, each in self.model.weights().items() if each.requires_grad
        }
        self.copies: list[tuple[Tensor, Tensor]] = []  # half weights, each with its master
        if weights_dtype != torch.float32:
            for name, weight in self.masters.items():
                self.masters[name] = weight.data.requires_grad_()
                weight.data = weight.data.to(weights_dtype)
                self.copies.append((weight, self.masters[name]))
        ddp = DistributedDataParallelKwargs(broadcast_buffers=False)
        self.accelerator = Accelerator(cpu=self.ranks.device.type == "cpu", kwargs_handlers=[ddp])
        self.wrapped = self.root  # one process needs no wrapper
        if self.ranks.count > 1:
            self.wrapped = self.accelerator.prepare(self.root)
            # DDP regroups its buckets after the first step. On three or more ranks that changes the order of
            # summation, so the first step after a resume would differ from an unbroken run's in its last bits.
            private_apis.keep_ddp_buckets(self.wrapped)
        self.optimizer.bind(self.masters)
        self._create_optimizer_state()

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss * self.scale)

    def _update(self) -> float:
        for weight, master in self.copies:
            master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        norm = self._unscale_and_clip(self.masters.values())
        if math.isfinite(norm):
            self.optimizer.elementwise.step()
            for weight, master in self.copies:
                weight.data.copy_(master.data)
        self.optimizer.elementwise.zero_grad()
        return norm

    def _unsharded(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def set_state(self, name: str, state: str, value: Tensor) -> None:
        self.gather(name, state).copy_(value)

    def set_weight(self, name: str, value: Tensor) -> None:
        self.masters[name].data.copy_(value)
        if self.copies:
            self.weights[name].data.copy_(value)
