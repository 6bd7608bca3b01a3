"""DeepSpeed, ZeRO stages 0 to 3."""

import logging
import math
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.errors import UserError, import_extra
from asr_train.engine.base import Engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.deepspeed_json import deepspeed_json, zero3_defaults
from asr_train.engine.exchange import equal_span
from asr_train.engine.precision import DTYPES
from asr_train.engine.ranks import Ranks
from asr_train.engine.wrapper import move_buffers
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import fetcher, place


def import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    import_extra("transformers", "deepspeed")  # Accelerate's DeepSpeed path needs it
    deepspeed = import_extra("deepspeed", "deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # it logs to standard output
    if device.type == "cpu":  # gloo does the work, so spare the user a compiler and a build of minutes
        private_apis.disable_shared_memory_collectives(deepspeed)
    return deepspeed


def _with_input_gradient(_block: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 frees a block's weights once its input has a gradient, which is too early if the input needs none."""
    if not inputs:
        return inputs
    first = inputs[0]
    if isinstance(first, Tensor) and first.is_floating_point() and not first.requires_grad:
        return first.detach().requires_grad_(), *inputs[1:]
    return inputs


class DeepSpeedEngine(Engine):
    def __init__(self, model: Recogniser, setup: EngineSetup, ranks: Ranks) -> None:
        self.deepspeed = import_deepspeed(ranks.device)
        self.json = deepspeed_json(setup, ranks.count)
        self.stage: int = self.json["zero_optimization"]["stage"]
        self.name = f"DeepSpeed ZeRO-{self.stage}"
        self.shards_weights = self.stage == 3
        super().__init__(model, setup, ranks)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self.wrapped.set_gradient_accumulation_boundary(last)
        yield

    def span(self, name: str) -> range:
        weight = self.weights[name]
        size = self.shapes[name].numel()
        if hasattr(weight, "ds_tensor"):
            return equal_span(size, self.ranks)
        if self.stage and weight.requires_grad:
            return private_apis.zero_span(weight)
        return range(size)

    def part(self, name: str, state: str | None = None) -> Tensor:
        weight = self.weights[name]
        if self.stage and weight.requires_grad:
            own = private_apis.zero_master_part(self.zero, weight, state)
        elif state:
            own = self.optimizer.elementwise.state[weight][state]
        else:
            own = getattr(weight, "ds_tensor", weight)
        return own.detach().flatten()[: len(self.span(name))]  # ZeRO-3 pads the last parts

    def refresh(self, names: Collection[str]) -> None:
        if self.stage == 3:
            for name in names:
                self.weights[name].partition()  # small weights are kept whole between steps, and that copy is stale
                self.weights[name].ds_tensor[: len(self.span(name))].copy_(self.part(name))
            # ZeRO-3 gathers on a stream of its own, which does not wait for these writes.
            self.deepspeed.get_accelerator().synchronize()
        elif self.stage:
            self.zero.update_lp_params()

    def gradient_bytes(self) -> int:
        """Besides its part, ZeRO-1 keeps whole gradients, and ZeRO-2 two buckets of them."""
        whole = sum(self.shapes[name].numel() for name in self.trainable)
        unsharded = {1: whole, 2: 2 * min(whole, self.wrapped.zero_reduce_bucket_size())}.get(self.stage, 0)
        return super().gradient_bytes() + unsharded * self._storage_dtypes()[0].itemsize

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        dtype = DTYPES[self.setup.precision if self.stage else "fp32"]
        return dtype, dtype

    def _wrap(self, weights_dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
        self.weights = parameters = self.model.weights()
        # DeepSpeed makes its masters from weights that it has already rounded to half precision.
        exact = {}
        if weights_dtype != torch.float32:
            exact = {name: fetcher(parameters[name]) for name in self.trainable}
        self._place(weights_dtype)
        if self.stage == 3:
            repeated = self.model.repeated_blocks()  # as one unit, each call would reduce all their gradients
            for block in self.model.blocks():
                if block not in repeated:
                    private_apis.gather_as_one_unit(block)
                if any(weight.requires_grad for weight in block.parameters()):
                    block.register_forward_pre_hook(_with_input_gradient)
        elementwise = self.optimizer.bind(parameters)
        precision = self.setup.precision if exact else "no"
        self.accelerator = Accelerator(
            gradient_accumulation_steps=self.json["gradient_accumulation_steps"],
            mixed_precision=precision,
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self.json, zero3_init_flag=False),
        )
        # Or transformers would shard each model that one rank builds later, and wait for the other ranks to do so too.
        import_extra("transformers.integrations.deepspeed", "deepspeed").unset_hf_deepspeed_config()
        try:
            self.wrapped, _ = self.accelerator.prepare(self.root, elementwise)
        except ValueError as error:  # also what its validation of the JSON raises
            raise UserError(f"DeepSpeed refuses this set-up: {error}") from error
        self.zero = self.wrapped.optimizer
        if self.stage == 3:
            for number, flat in enumerate(self.zero.fp32_partitioned_groups_flat):
                self.optimizer.create_state(elementwise.param_groups[self.zero.sub_group_to_group_id[number]], flat)
        else:
            self._create_optimizer_state()
        if self.stage in (1, 2):
            private_apis.link_zero_optimizer_state(self.zero)
        self.weights = self.model.weights()
        for name, fetch in exact.items():
            self.set_part(name, fetch())

    def _place(self, dtype: torch.dtype) -> None:
        """Under ZeRO-3, each weight is sharded before the next is fetched."""
        move_buffers(self.model, self.ranks.device)
        if self.stage == 3:
            blocks = [list(block.parameters()) for block in self.model.blocks()]
            weights = max((sum(each.numel() for each in block) for block in blocks), default=0)
            gradients = max((sum(each.numel() for each in block if each.requires_grad) for block in blocks), default=0)
            self.json["zero_optimization"] = zero3_defaults(weights, gradients) | self.json["zero_optimization"]
        first: Any = None
        for weight in self.model.parameters():
            place(weight, self.ranks.device, dtype)
            if first is not None:
                first.convert_to_zero_parameters(param_list=[weight])
            elif self.stage == 3:
                first = weight
                self.deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=self.json, dtype=dtype)

    def _backward(self, loss: Tensor) -> None:
        if self.stage:  # ZeRO applies and removes the scale; our scaler alone decides what it is
            self.zero.loss_scaler = self.deepspeed.runtime.fp16.loss_scaler.LossScaler(self.scale)
        else:
            loss = loss * self.scale
        self.wrapped.backward(loss, scale_wrt_gas=False)

    def _update(self) -> float:
        if self.stage:
            self.wrapped.step()
            if self.zero.overflow:
                return math.nan
            return float(self.wrapped.get_global_grad_norm())
        norm = self._unscale_and_clip(self.model.parameters())
        if math.isfinite(norm):
            self.wrapped.step()
        self.wrapped.zero_grad()
        return norm

    def _unsharded(self, units: list[nn.Module]) -> AbstractContextManager[Any]:
        elsewhere = set(self.model.blocks()).difference(units) if self.root in units else ()
        left_out = {weight for block in elsewhere for weight in block.parameters()}
        weights = [weight for weight in nn.ModuleList(units).parameters() if weight not in left_out]
        return self.deepspeed.zero.GatheredParameters(weights, enabled=self.stage == 3)
