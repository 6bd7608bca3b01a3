"""The reference of DPO and GRPO, where it is the model as it started."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.engine.frozen import sharded_stand_ins, standing_in
from asr_train.engine.on_demand import Gathering, around_calls
from asr_train.engine.ranks import Ranks
from asr_train.engine.wrapper import slots
from asr_train.models.contract import Forward, Recogniser

# Takes the trained model's forward, from `Engine.evaluating`, and gives the reference's.
Reference = Callable[[Forward], Forward]


class StartingWeights:
    """Runs the trained model with the starting values in place of its trainable weights.

    Frozen weights are not copied. With new LoRA adapters, which start at zero, this is the model with its adapters off.
    """

    def __init__(self, model: Recogniser, start: Mapping[str, Tensor], sharded_over: Ranks | None = None) -> None:
        """Before an engine has changed the model. `start` has its weights by plain name."""
        names = {id(weight): name for name, weight in model.weights().items() if weight.requires_grad}
        self.names = {slot: names[id(weight)] for slot, weight in slots(model).items() if id(weight) in names}
        self.sharded: dict[nn.Module, Gathering] = {}
        if sharded_over:
            for block in model.blocks():
                own = [slot for slot in slots(block) if slot in self.names]
                if values := {slot: partial(start.__getitem__, self.names.pop(slot)) for slot in own}:
                    self.sharded[block] = sharded_stand_ins(values, torch.float32, sharded_over)
        self.values = {name: start[name].detach().clone() for name in self.names.values()}

    def __call__(self, forward: Forward) -> Forward:
        def as_started(compute: Any, batch: Batch) -> Any:
            with ExitStack() as stack:
                for block, stand_ins in self.sharded.items():
                    stack.enter_context(around_calls(block, stand_ins))
                stack.enter_context(standing_in({slot: self._value(*slot) for slot in self.names}))
                return forward(compute, batch)

        return as_started

    def _value(self, module: nn.Module, key: str) -> Tensor:
        """It is moved to the device and dtype that the engine computes with, once."""
        name, trained = self.names[module, key], getattr(module, key)
        self.values[name] = self.values[name].to(trained.device, trained.dtype)
        return self.values[name]
