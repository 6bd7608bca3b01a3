"""The two kinds of named state that a checkpoint holds, and their copies in host memory."""

import logging
import mmap
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from asr_train import migrations
from asr_train.checkpoint import layout
from asr_train.data.sampling.plan import cut
from asr_train.engine.ranks import Ranks
from asr_train.storage.files import read_json


class Stateful(Protocol):
    """A state that is saved under its name in state.json. The ranks' entries are merged, and rank 0's prevail."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class TensorState(Protocol):
    """A state that is saved as safetensors, in a folder that has its name."""

    @property
    def shapes(self) -> Mapping[str, torch.Size]: ...

    @property
    def from_main(self) -> Collection[str]:
        """The keys of tensors that may differ between ranks, of which rank 0's are saved."""

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]: ...

    def collect(self, owners: Mapping[str, int], into: Mapping[str, Tensor]) -> None:
        """Copies each of these keys' tensors, whole, into its owner's host tensor. All ranks must call it."""


def restore_states(checkpoint: Path, states: Mapping[str, Stateful]) -> None:
    """Loads the states. One that the checkpoint lacks, such as the loss scale of a run in fp32, stays as it is."""
    stored = migrations.checkpoint_state(read_json(checkpoint / layout.STATE))
    for name, state in states.items():
        if stored.get(name) is not None:
            state.load_state_dict(stored[name])


logger = logging.getLogger(__name__)

_BUCKET_VALUES = 1 << 24  # that a rank receives at a time
_ALIGNMENT = 64


class Snapshot:
    """A copy of a state's tensors in host memory, each whole on one rank.

    The buffer is kept between saves: copying into pages that are already mapped is several times faster.
    """

    def __init__(self, state: TensorState, ranks: Ranks) -> None:
        self.state = state
        self.ranks = ranks
        self.tensors: dict[str, Tensor] = {}  # this rank's share
        self.owners: dict[str, int] = {}
        self._pinned: Tensor | None = None
        loads = [0] * ranks.count
        for key, shape in sorted(state.shapes.items(), key=lambda item: -item[1].numel()):
            owner = 0 if key in state.from_main else loads.index(min(loads))
            self.owners[key] = owner
            loads[owner] += shape.numel()

    def take(self) -> None:
        """Copies the present values. All ranks must call it."""
        if not self.tensors:
            self._allocate()
        keys = list(self.owners)
        sizes = np.array([self.state.shapes[key].numel() for key in keys])
        for start, end in cut(sizes, _BUCKET_VALUES * self.ranks.count):
            self.state.collect({key: self.owners[key] for key in keys[start:end]}, self.tensors)
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize()

    def close(self) -> None:
        if self._pinned is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
        self._pinned = None
        self.tensors = {}

    def _allocate(self) -> None:
        """Takes one buffer of the exact size. torch's pinned allocator would round each tensor up to a power of two."""
        shapes = self.state.shapes
        dtypes = self.state.dtypes
        own = [key for key, owner in self.owners.items() if owner == self.ranks.rank]
        if not own:
            return
        sizes = [shapes[key].numel() * dtypes[key].itemsize for key in own]
        aligned = [size + -size % _ALIGNMENT for size in sizes]
        *starts, total = accumulate(aligned, initial=0)
        pages = mmap.mmap(-1, total + 1, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_DONTFORK"):  # or each loader worker would get a copy of the pinned pages
            pages.madvise(mmap.MADV_DONTFORK)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        if self.ranks.device.type == "cuda":
            self._pin(buffer)
        for key, start, size in zip(own, starts, sizes, strict=True):
            self.tensors[key] = buffer[start : start + size].view(dtypes[key]).view(shapes[key])

    def _pin(self, buffer: Tensor) -> None:
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0))
            self._pinned = buffer
        except torch.cuda.CudaError as error:
            logger.warning("Saves will pause for longer, as %.1f GB cannot be pinned: %s", len(buffer) / 1e9, error)
            with suppress(RuntimeError):  # CUDA reports the same error once more, at the next kernel
                torch.ones(1, device=self.ranks.device)
