"""FSDP2: weights, gradients and optimizer state are sharded by the model's blocks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

from asr_train.core import private_apis
from asr_train.core.errors import UserError
from asr_train.engine.base import Engine
from asr_train.engine.precision import DTYPES


class FsdpEngine(Engine):
    name = "FSDP2"

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Gradients are reduced after every micro-batch: waiting for the last would keep them whole on each rank."""
        yield

    def gather(self, name: str, state: str | None = None) -> Tensor:
        weight = self.weights[name]
        return self._whole(self.optimizer.elementwise.state[weight][state] if state else weight.detach())

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        config = self.setup.config
        if config.fsdp.param_dtype and config.weights_dtype not in (None, config.fsdp.param_dtype):
            raise UserError("weights_dtype and fsdp.param_dtype name the same thing under FSDP2, and differ. Set one.")
        weights = config.fsdp.param_dtype or config.weights_dtype or self.setup.precision
        return DTYPES[weights], DTYPES[config.frozen_dtype or "fp32"]

    def _wrap(self, weights_dtype: torch.dtype) -> None:
        config, device = self.setup.config.fsdp, self.ranks.device
        if scalars := [name for name, weight in self.model.named_parameters() if weight.ndim == 0]:
            raise UserError(f"FSDP2 cannot shard the scalar parameter {scalars[0]}. Give it the shape [1].")
        policy = MixedPrecisionPolicy(
            param_dtype=None if weights_dtype == torch.float32 else weights_dtype,
            reduce_dtype=DTYPES[config.reduce_dtype or self.setup.precision],
            cast_forward_inputs=False,
        )
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if config.cpu_offload else OffloadPolicy()
        if device.type == "cpu":
            PartialState().distributed_type = DistributedType.MULTI_GPU  # or Accelerate ignores the plugin
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
        self.accelerator = Accelerator(fsdp_plugin=plugin)
        # Accelerate chooses units by class name, and on its own casts inputs. It accepts a model sharded already.
        mesh = init_device_mesh(device.type, (self.ranks.count,))
        for unit in (*self.model.blocks(), self.root):
            reshard = config.reshard_after_forward and unit is not self.root
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, offload_policy=offload)
        self.wrapped, _ = self.accelerator.prepare(self.root, self.optimizer.bind(self.model.weights()))
        # Accelerate demands an optimizer, and matches its parameters by address, which confuses all empty shards.
        self.optimizer.bind(self.model.weights())
        self._create_optimizer_state()

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss * self.scale)

    def _update(self) -> float:
        norm = self._unscale_and_clip(self.weights[name] for name in self.trainable)
        if math.isfinite(norm):
            self.optimizer.elementwise.step()
        self.optimizer.elementwise.zero_grad()
        return norm

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @contextmanager
    def _unsharded(self) -> Iterator[None]:
        units = [module for module in self.root.modules() if isinstance(module, FSDPModule)]
        private_apis.initialise_fsdp(self.root)
        for unit in units:
            unit.unshard()
        try:
            yield
        finally:
            for unit in units:
                unit.reshard()

    def set_state(self, name: str, state: str, value: Tensor) -> None:
        _set_shard(self.optimizer.elementwise.state[self.weights[name]][state], value)

    def set_weight(self, name: str, value: Tensor) -> None:
        _set_shard(self.weights[name].detach(), value)


def _set_shard(target: Any, whole: Tensor) -> None:
    part = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.to_local().copy_(part.to_local())
