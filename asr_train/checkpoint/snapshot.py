"""Copies the training state to host memory, each tensor whole on one rank."""

from collections.abc import Collection

import torch
from torch import Tensor

from asr_train.engine.base import MOMENTS, Engine


class Snapshot:
    """The buffers are kept between saves: copying into pages that are already mapped is several times faster."""

    def __init__(self, engine: Engine, excluded: Collection[str]) -> None:
        self.engine = engine
        self.weights: dict[str, Tensor] = {}
        self.optimizer: dict[str, Tensor] = {}
        self.owners: dict[str, int] = {}
        self._trainable = set(engine.trainable)
        loads = [0] * engine.ranks.count
        buffers = {name for name, weight in engine.weights.items() if not isinstance(weight, torch.nn.Parameter)}
        for name, shape in sorted(engine.shapes.items(), key=lambda item: -item[1].numel()):
            if name not in excluded:
                self.owners[name] = 0 if name in buffers else loads.index(min(loads))
                loads[self.owners[name]] += shape.numel() * (3 if name in self._trainable else 1)

    def take(self) -> None:
        """All ranks must call it. Beyond its own share, a rank holds one tensor at a time."""
        engine = self.engine
        for name, owner in self.owners.items():
            for moment in (None, *MOMENTS) if name in self._trainable else (None,):
                whole = engine.gather(name, moment)
                if owner == engine.ranks.rank:
                    store, key = (self.optimizer, f"{name}.{moment}") if moment else (self.weights, name)
                    if key not in store:
                        store[key] = torch.empty(whole.shape, dtype=whole.dtype, pin_memory=whole.is_cuda)
                    store[key].copy_(whole, non_blocking=True)
        if engine.ranks.device.type == "cuda":
            torch.cuda.synchronize()
