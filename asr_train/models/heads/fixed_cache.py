"""A decoder's keys and values in buffers of a fixed size. transformers' own cache copies them all for each token."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer


class _FixedLayer(DynamicLayer):
    """Its keys and values are views of the buffers' filled part, so attention needs no mask for the rest."""

    keys: Tensor
    values: Tensor

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.positions = positions
        self.buffers: list[Tensor] = []  # each [hypotheses, heads, positions, width of a head]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.buffers:
            self.lazy_initialization(key_states, value_states)
        done = self.get_seq_length()
        if done + key_states.shape[2] > self.positions:  # a given transcript may be longer than any that is searched
            self.positions = 2 * (done + key_states.shape[2])
            if done:
                self.buffers = []
                self._write([self.keys, self.values], 0)
        self._write([key_states, value_states], done)
        return self.keys, self.values

    def reorder_cache(self, parents: Tensor) -> None:
        if self.buffers:
            self._write([self.keys.index_select(0, parents), self.values.index_select(0, parents)], 0)

    def _write(self, states: list[Tensor], start: int) -> None:
        hypotheses, heads, count, _ = states[0].shape
        if not self.buffers or hypotheses > len(self.buffers[0]):  # a beam has widened
            self.buffers = [each.new_empty(hypotheses, heads, self.positions, each.shape[3]) for each in states]
        for buffer, each in zip(self.buffers, states, strict=True):
            buffer[:hypotheses, :, start : start + count] = each
        self.keys, self.values = (buffer[:hypotheses, :, : start + count] for buffer in self.buffers)


def fixed_cache(config: Any, positions: int) -> Any:
    """A cache for so many positions of a decoder. Layers with a sliding window or a recurrent state keep their own."""
    cache = DynamicCache(config=config)
    if torch.is_grad_enabled():  # a backward pass needs each step's keys as they were
        return cache
    cache.layers = [_FixedLayer(positions) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache
