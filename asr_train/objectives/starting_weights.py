"""Runs the trained model as it was before the first step, for objectives that compare the two."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.engine.frozen import sharded_stand_ins, standing_in
from asr_train.engine.memory import shards_inference
from asr_train.engine.ranks import Gathering, Ranks, around_calls
from asr_train.engine.wrapper import Slot, slots
from asr_train.models.contract import Forward, Recogniser
from asr_train.objectives.builder import RunContext

# Takes the trained model's forward, from `Engine.evaluating`, and gives the reference's.
Reference = Callable[[Forward], Forward]


class StartingWeights:
    """Runs the trained model with the starting values in place of its trainable weights.

    Frozen weights are not copied. With new LoRA adapters, which start at zero, this is the model with its adapters off.
    """

    def __init__(self, model: Recogniser, start: Mapping[str, Tensor], sharded_over: Ranks | None = None) -> None:
        """An engine must not have changed the model yet. `start` has the starting weights by plain name."""
        names = {id(weight): name for name, weight in model.weights().items() if weight.requires_grad}
        self.names = {slot: names[id(weight)] for slot, weight in slots(model).items() if id(weight) in names}
        self.values: dict[str, Tensor] = {}  # those that are kept whole

        # A block's values stand in only during its call, since an engine may gather its weights just before that.
        self.in_blocks: dict[nn.Module, Gathering] = {}
        inside: set[Slot] = set()
        for block in model.blocks():
            own = [slot for slot in slots(block) if slot in self.names]
            inside.update(own)
            if own and sharded_over:
                self.in_blocks[block] = self._sharded(own, start, sharded_over)
            elif own:
                self.in_blocks[block] = self._whole(own, start)
        self.outside_blocks = self._whole([slot for slot in self.names if slot not in inside], start)

    def __call__(self, forward: Forward) -> Forward:
        def as_started(compute: Any, batch: Batch) -> Any:
            with self.outside_blocks(), ExitStack() as stack:
                for block, stand_ins in self.in_blocks.items():
                    stack.enter_context(around_calls(block, stand_ins))
                return forward(compute, batch)

        return as_started

    def _whole(self, own: list[Slot], start: Mapping[str, Tensor]) -> Gathering:
        for slot in own:
            name = self.names[slot]
            self.values[name] = start[name].detach().clone()
        return lambda: standing_in({slot: self._value(*slot) for slot in own})

    def _sharded(self, own: list[Slot], start: Mapping[str, Tensor], ranks: Ranks) -> Gathering:
        fetchers = {slot: partial(start.__getitem__, self.names[slot]) for slot in own}
        return sharded_stand_ins(fetchers, torch.float32, ranks)

    def _value(self, module: nn.Module, key: str) -> Tensor:
        """A starting value, which is moved once to the device and dtype that the engine computes with."""
        name = self.names[module, key]
        trained = getattr(module, key)
        self.values[name] = self.values[name].to(trained.device, trained.dtype)
        return self.values[name]


def starting_reference(model: Recogniser, weights: Mapping[str, Tensor], run: RunContext) -> Reference:
    trained_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    if shards_inference(run.setup.config.shard_inference, trained_bytes, run.ranks):
        return StartingWeights(model, weights, run.ranks)
    return StartingWeights(model, weights)
