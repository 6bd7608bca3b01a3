"""An engine's tensors as a checkpoint sees them: each whole and under its name, however the engine stores it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from asr_train.engine.base import Engine


class WeightTensors:
    def __init__(self, engine: Engine, left_out: Collection[str]) -> None:
        self.engine = engine
        self.shapes = {name: shape for name, shape in engine.shapes.items() if name not in left_out}
        # Buffers are not kept equal between ranks.
        self.from_main = {name for name in self.shapes if not isinstance(engine.weights[name], nn.Parameter)}

    def gather(self, key: str) -> Tensor:
        return self.engine.gather(key)


class OptimizerTensors:
    """A tensor's key is WEIGHT.STATE."""

    from_main: Collection[str] = ()

    def __init__(self, engine: Engine) -> None:
        self.engine, optimizer = engine, engine.optimizer
        self.names = {
            f"{name}.{state}": (name, state)
            for name, group in optimizer.groups.items()
            for state in optimizer.state_names(group)
        }
        self.shapes: dict[str, torch.Size] = {key: engine.shapes[name] for key, (name, _) in self.names.items()}

    def gather(self, key: str) -> Tensor:
        return self.engine.gather(*self.names[key])

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Reads one tensor at a time."""
        for name, state in self.names.values():
            self.engine.set_state(name, state, self.engine.optimizer.stored_state(stored, name, state))
