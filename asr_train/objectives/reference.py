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
from asr_train.engine.wrapper import Slot, slots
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
        self.values: dict[str, Tensor] = {}  # those that are kept whole

        def whole(own: list[Slot]) -> Gathering:
            self.values |= {self.names[slot]: start[self.names[slot]].detach().clone() for slot in own}
            return lambda: standing_in({slot: self._value(*slot) for slot in own})

        def sharded(own: list[Slot], ranks: Ranks) -> Gathering:
            values = {slot: partial(start.__getitem__, self.names[slot]) for slot in own}
            return sharded_stand_ins(values, torch.float32, ranks)

        # A block's values stand in only during its call, since an engine may gather its weights just before that.
        by_block = {block: [slot for slot in slots(block) if slot in self.names] for block in model.blocks()}
        self.in_blocks = {
            block: sharded(own, sharded_over) if sharded_over else whole(own) for block, own in by_block.items() if own
        }
        inside = {slot for own in by_block.values() for slot in own}
        self.outside_blocks = whole([slot for slot in self.names if slot not in inside])

    def __call__(self, forward: Forward) -> Forward:
        def as_started(compute: Any, batch: Batch) -> Any:
            with self.outside_blocks(), ExitStack() as stack:
                for block, stand_ins in self.in_blocks.items():
                    stack.enter_context(around_calls(block, stand_ins))
                return forward(compute, batch)

        return as_started

    def _value(self, module: nn.Module, key: str) -> Tensor:
        """It is moved to the device and dtype that the engine computes with, once."""
        name = self.names[module, key]
        trained = getattr(module, key)
        self.values[name] = self.values[name].to(trained.device, trained.dtype)
        return self.values[name]
