"""Keeps what frozen layers give for each clip, for the next epoch or validation that has the very same samples."""

import hashlib
from collections.abc import Callable

import torch
from torch import nn

from asr_train.core.batch import Batch
from asr_train.models.outputs import Encoded, stacked


class FrozenOutputs:
    """Each clip is computed alone, so it gets the same bits whether it was kept or not, and a resume stays exact.

    Once it is full it stays as it is. Epochs go round all clips, so each would be replaced before it came again.
    """

    def __init__(self, room: float) -> None:
        """`room` is in bytes, on the host."""
        self.room = room
        self._kept: dict[tuple[str, bytes], Encoded] = {}

    def of(self, batch: Batch, compute: Callable[[Batch], Encoded], kind: str = "") -> Encoded:
        """`compute` must depend on nothing but the samples and `kind`."""
        waveforms = batch.waveforms.cpu().numpy()
        clips = []
        for place, row in enumerate(batch.rows):
            key = (kind, hashlib.sha256(waveforms[place, : row.samples].tobytes()).digest())
            clip = self._kept.get(key)
            if clip is None:
                with torch.no_grad():
                    clip = compute(batch.select([place]))
                if not row.window:  # those are joined anew in each epoch
                    self._keep(key, clip)
            clips.append(clip._replace(states=batch.on_device(clip.states)))
        return stacked(clips)

    def _keep(self, key: tuple[str, bytes], clip: Encoded) -> None:
        if clip.states.nbytes <= self.room:
            self.room -= clip.states.nbytes
            self._kept[key] = clip._replace(states=clip.states.cpu())


def is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())
