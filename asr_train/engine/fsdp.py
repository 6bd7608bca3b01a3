"""FSDP2: weights, gradients and optimizer state are sharded by the model's blocks."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from asr_train.core import private_apis
from asr_train.core.errors import UserError
from asr_train.engine.base import Engine
from asr_train.engine.exchange import equal_span
from asr_train.engine.precision import DTYPES
from asr_train.engine.wrapper import slots
from asr_train.models.deferred import fetcher


class FsdpEngine(Engine):
    name = "FSDP2"
    shards_weights = True

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Gradients are reduced after every micro-batch: waiting for the last would keep them whole on each rank."""
        yield

    def span(self, name: str) -> range:
        shape = self.shapes[name]
        if isinstance(self.weights[name], DTensor):
            return equal_span(shape[0], self.ranks, shape[1:].numel())
        return range(shape.numel())

    def part(self, name: str, state: str | None = None) -> Tensor:
        weight = self.weights[name]
        tensor = self.optimizer.elementwise.state[weight][state] if state else weight.detach()
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        return tensor.flatten()

    def refresh(self, names: Collection[str]) -> None:
        """Each forward pass makes its own copies."""

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        config = self.setup.config
        if config.fsdp.param_dtype and config.weights_dtype not in (None, config.fsdp.param_dtype):
            raise UserError("weights_dtype and fsdp.param_dtype name the same thing under FSDP2, and differ. Set one.")
        weights = config.fsdp.param_dtype or config.weights_dtype or self.setup.precision
        return DTYPES[weights], DTYPES[config.frozen_dtype or "fp32"]

    def _wrap(self, weights_dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
        config = self.setup.config.fsdp
        device = self.ranks.device
        scalars = [name for name, weight in self.model.named_parameters() if weight.ndim == 0]
        if scalars:
            raise UserError(f"FSDP2 cannot shard the scalar parameter {scalars[0]}. Give it the shape [1].")
        policy = MixedPrecisionPolicy(
            param_dtype=None if weights_dtype == torch.float32 else weights_dtype,
            reduce_dtype=DTYPES[config.reduce_dtype or self.setup.precision],
            cast_forward_inputs=False,
        )
        offload = OffloadPolicy()
        shard_device = device
        if config.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")
            shard_device = torch.device("cpu")
        # Accelerate would ignore the plugin on a CPU, and for a second model in one process.
        PartialState().distributed_type = DistributedType.MULTI_GPU
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
        self.accelerator = Accelerator(fsdp_plugin=plugin)
        values = {name: fetcher(each) for name, each in self.model.weights().items() if isinstance(each, nn.Parameter)}
        _move_to_meta_device(self.model, frozen_dtype)
        # Accelerate chooses units by class name, and on its own casts inputs. It accepts a model sharded already.
        mesh = init_device_mesh(device.type, (self.ranks.count,))
        for unit in (*self.model.blocks(), self.root):
            reshard = config.reshard_after_forward and unit is not self.root
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, offload_policy=offload)
        _allocate_shards(self.root, shard_device)
        self.weights = self.model.weights()
        for name, fetch in values.items():
            self.set_part(name, fetch())
        self.wrapped, _ = self.accelerator.prepare(self.root, self.optimizer.bind(self.weights))
        # Accelerate demands an optimizer, and matches its parameters by address, which confuses all empty shards.
        self.weights = self.model.weights()
        self.optimizer.bind(self.weights)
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
        if isinstance(tensor, DTensor):
            return tensor.full_tensor()
        return tensor

    @contextmanager
    def _unsharded(self, units: list[Any]) -> Iterator[None]:
        private_apis.initialise_fsdp(self.root)
        for unit in units:
            unit.unshard()
        try:
            yield
        finally:
            for unit in units:
                unit.reshard()


def _move_to_meta_device(model: nn.Module, frozen_dtype: torch.dtype) -> None:
    """Tied weights stay tied."""
    moved: dict[Tensor, nn.Parameter] = {}
    for (module, key), weight in slots(model).items():
        dtype = weight.dtype if weight.requires_grad else frozen_dtype
        empty = torch.empty(weight.shape, dtype=dtype, device="meta")
        setattr(module, key, moved.setdefault(weight, nn.Parameter(empty, weight.requires_grad)))


def _allocate_shards(root: nn.Module, device: torch.device) -> None:
    """`to_empty` would also wipe the buffers, which have their values and are on the right device already."""
    buffers = [(module, dict(module.named_buffers(recurse=False, remove_duplicate=False))) for module in root.modules()]
    root.to_empty(device=device)
    for module, own in buffers:
        for key, buffer in own.items():
            setattr(module, key, buffer)
