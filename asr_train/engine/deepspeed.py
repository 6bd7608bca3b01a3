"""DeepSpeed, ZeRO stages 0 to 3."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor

from asr_train.core import private_apis
from asr_train.core.errors import UserError, import_extra
from asr_train.engine.base import Engine, EngineSetup
from asr_train.engine.deepspeed_json import deepspeed_json
from asr_train.engine.precision import DTYPES
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser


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
    if inputs and isinstance(first := inputs[0], Tensor) and first.is_floating_point() and not first.requires_grad:
        return first.detach().requires_grad_(), *inputs[1:]
    return inputs


class DeepSpeedEngine(Engine):
    def __init__(self, model: Recogniser, setup: EngineSetup, ranks: Ranks) -> None:
        self.deepspeed = import_deepspeed(ranks.device)
        self.json = deepspeed_json(setup, ranks.count)
        self.stage: int = self.json["zero_optimization"]["stage"]
        self.name = f"DeepSpeed ZeRO-{self.stage}"
        super().__init__(model, setup, ranks)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self.wrapped.set_gradient_accumulation_boundary(last)
        yield

    def gather(self, name: str, state: str | None = None) -> Tensor:
        weight, tools = self.weights[name], self.deepspeed.utils
        if self.stage and weight.requires_grad:
            if state:
                return tools.safe_get_full_optimizer_state(weight, state)
            return tools.safe_get_full_fp32_param(weight)
        if state:
            return self.optimizer.elementwise.state[weight][state]
        with self.deepspeed.zero.GatheredParameters([weight], enabled=hasattr(weight, "ds_id")):
            return weight.detach().clone()

    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        dtype = DTYPES[self.setup.precision if self.stage else "fp32"]
        return dtype, dtype

    def _wrap(self, weights_dtype: torch.dtype) -> None:
        parameters = self.model.weights()
        # DeepSpeed makes its masters from weights that it has already rounded to half precision.
        exact = {name: parameters[name].data for name in self.trainable} if weights_dtype != torch.float32 else {}
        if self.stage == 3:
            for block in self.model.blocks():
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
        for name, value in exact.items():
            self._set_master(parameters[name], value)

    def _backward(self, loss: Tensor) -> None:
        if self.stage:  # ZeRO applies and removes the scale; our scaler alone decides what it is
            self.zero.loss_scaler = self.deepspeed.runtime.fp16.loss_scaler.LossScaler(self.scale)
        self.wrapped.backward(loss if self.stage else loss * self.scale, scale_wrt_gas=False)

    def _update(self) -> float:
        if self.stage:
            self.wrapped.step()
            return math.nan if self.zero.overflow else float(self.wrapped.get_global_grad_norm())
        norm = self._unscale_and_clip(self.model.parameters())
        if math.isfinite(norm):
            self.wrapped.step()
        self.wrapped.zero_grad()
        return norm

    @contextmanager
    def _unsharded(self) -> Iterator[None]:
        with self.deepspeed.zero.GatheredParameters(list(self.model.parameters()), enabled=self.stage == 3):
            yield

    def set_state(self, name: str, state: str, value: Tensor) -> None:
        weight = self.weights[name]
        if self.stage == 3:
            self.deepspeed.utils.safe_set_local_optimizer_state(weight, self._own_part(value), state)
        elif self.stage:
            self.deepspeed.utils.safe_set_full_optimizer_state(weight, value, state)
        else:
            self.optimizer.elementwise.state[weight][state].copy_(value)

    def set_weight(self, name: str, value: Tensor) -> None:
        weight: Any = self.weights[name]
        self._set_master(weight, value)
        if self.stage == 3:
            weight.ds_tensor.copy_(self._own_part(value))
        if weight.numel():  # under ZeRO-3, only small weights are kept whole between steps
            weight.data.copy_(value)

    def _set_master(self, weight: Tensor, value: Tensor) -> None:
        if self.stage == 3:
            self.deepspeed.utils.safe_set_local_fp32_param(weight, self._own_part(value))
        elif self.stage:
            self.deepspeed.utils.safe_set_full_fp32_param(weight, value)

    def _own_part(self, value: Tensor) -> Tensor:
        """ZeRO-3 pads each weight to equal parts, which its setters for whole tensors do not allow for."""
        return F.pad(value.flatten(), (0, -value.numel() % self.ranks.count)).view(self.ranks.count, -1)[
            self.ranks.rank
        ]
