"""Copies a state's tensors to host memory, each whole on one rank."""

import torch
from torch import Tensor

from asr_train.checkpoint.states import TensorState
from asr_train.engine.ranks import Ranks


class Snapshot:
    """The buffers are kept between saves: copying into pages that are already mapped is several times faster."""

    def __init__(self, state: TensorState, ranks: Ranks) -> None:
        self.state, self.ranks = state, ranks
        self.tensors: dict[str, Tensor] = {}  # this rank's share
        self.owners: dict[str, int] = {}
        loads = [0] * ranks.count
        for key, shape in sorted(state.shapes.items(), key=lambda item: -item[1].numel()):
            self.owners[key] = 0 if key in state.from_main else loads.index(min(loads))
            loads[self.owners[key]] += shape.numel()

    def take(self) -> None:
        """All ranks must call it. Beyond its own share, a rank holds one tensor at a time."""
        for key, owner in self.owners.items():
            whole = self.state.gather(key)
            if owner == self.ranks.rank:
                if key not in self.tensors:
                    self.tensors[key] = torch.empty(whole.shape, dtype=whole.dtype, pin_memory=whole.is_cuda)
                self.tensors[key].copy_(whole, non_blocking=True)
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize()
