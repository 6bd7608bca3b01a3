"""The two kinds of named state that a checkpoint holds. It knows nothing of what they mean."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from asr_train import migrations
from asr_train.checkpoint import layout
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
