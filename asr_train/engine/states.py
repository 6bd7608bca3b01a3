"""An engine's tensors as a checkpoint sees them: each whole and under its name, however the engine stores it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from asr_train.engine.base import Engine


class _EngineTensors:
    def __init__(self, engine: Engine, names: dict[str, tuple[str, str | None]]) -> None:
        """`names` has each key's weight, and the optimizer state if it is one."""
        self.engine = engine
        self.names = names
        self.shapes = {key: engine.shapes[name] for key, (name, _) in names.items()}
        self.dtypes: dict[str, torch.dtype] = {key: engine.part(*each).dtype for key, each in names.items()}
        # Buffers are not kept equal between ranks.
        self.from_main = {key for key, (name, _) in names.items() if not isinstance(engine.weights[name], nn.Parameter)}

    def collect(self, owners: Mapping[str, int], into: Mapping[str, Tensor]) -> None:
        for state in dict.fromkeys(self.names[key][1] for key in owners):
            keys = {self.names[key][0]: key for key in owners if self.names[key][1] == state}
            self.engine.exchange.collect(
                {name: self.engine.part(name, state) for name in keys},
                {name: owners[key] for name, key in keys.items()},
                {name: into[key] for name, key in keys.items() if key in into},
            )


class WeightTensors(_EngineTensors):
    def __init__(self, engine: Engine, left_out: Collection[str]) -> None:
        super().__init__(engine, {name: (name, None) for name in engine.shapes if name not in left_out})


class OptimizerTensors(_EngineTensors):
    """A tensor's key is WEIGHT.STATE."""

    def __init__(self, engine: Engine) -> None:
        optimizer = engine.optimizer
        states = [(name, state) for name, group in optimizer.groups.items() for state in optimizer.state_names(group)]
        super().__init__(engine, {f"{name}.{state}": (name, state) for name, state in states})

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Reads this rank's part of one tensor at a time."""
        for name, state in self.names.values():
            self.engine.set_part(name, self.engine.optimizer.stored_state(stored, name, str(state)), state)
