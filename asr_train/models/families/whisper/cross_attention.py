"""Whisper's cross-attention in decoding, with all that one call keeps in an object of its own.

A decoder layer passes its `encoder_hidden_states` on to the cross-attention untouched. So a `Memory` can be given in
their place, and do the attending. The layer is still called as a whole, which is what a sharding engine needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.models.heads.autoregressive import HypothesesByRow


class Memory(ABC):
    """The encoder's [rows, frames, width] of states, with the mask of the frames to attend to."""

    def __init__(self, states: Tensor, mask: Tensor | None) -> None:
        self.states = states
        self.mask = mask

    @abstractmethod
    def attend(self, attention: Any, hidden: Tensor) -> Tensor:
        """The output of a layer's cross-attention, for [sequences, positions, width] of its input."""

    def _keys_and_values(self, attention: Any) -> tuple[Tensor, Tensor]:
        return _split(attention.k_proj(self.states), attention), _split(attention.v_proj(self.states), attention)

    def _output(self, attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = F.scaled_dot_product_attention(queries, keys, values, self.mask, scale=1.0)
        return attention.out_proj(attended.transpose(1, 2).flatten(2))


class CachedMemory(Memory):
    """The memory of a search. It keeps one copy of each row's keys and values for all of its hypotheses."""

    def __init__(self, states: Tensor, mask: Tensor | None) -> None:
        super().__init__(states, mask)
        self.hypotheses = HypothesesByRow(len(states))
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}  # by layer

    def attend(self, attention: Any, hidden: Tensor) -> Tensor:
        if attention.layer_idx not in self.cache:
            self.cache[attention.layer_idx] = self._keys_and_values(attention)
        keys, values = self.cache[attention.layer_idx]
        queries = _queries(attention, self.hypotheses.together(hidden))
        return self.hypotheses.apart(self._output(attention, queries, keys, values))

    def follow(self, parents: Tensor) -> None:
        """Follows a step of the search, in which each hypothesis continues the one that `parents` names."""
        rows = self.hypotheses.follow(parents)
        for layer in self.cache:  # one at a time, so that a copy takes little more memory
            keys, values = self.cache[layer]
            self.cache[layer] = keys[rows], values[rows]
        if self.mask is not None:
            self.mask = self.mask[rows]


class RecordingMemory(Memory):
    """The memory of one pass over known text. It records the queries and keys of the alignment heads."""

    def __init__(self, states: Tensor, mask: Tensor | None, heads: Mapping[int, list[int]]) -> None:
        super().__init__(states, mask)
        self.heads = heads
        self.queries: list[Tensor] = []  # [rows, heads, positions, width] for each layer that has such heads
        self.keys: list[Tensor] = []  # [rows, heads, frames, width]

    def attend(self, attention: Any, hidden: Tensor) -> Tensor:
        queries = _queries(attention, hidden)
        keys, values = self._keys_and_values(attention)
        heads = self.heads.get(attention.layer_idx)
        if heads:
            self.queries.append(queries[:, heads])
            self.keys.append(keys[:, heads])
        return self._output(attention, queries, keys, values)

    def weights(self, row: int, positions: slice, frames: int) -> np.ndarray:
        """[heads, positions, frames]: how strongly these positions of a row attend to each of its first frames."""
        queries = torch.cat([layer[row, :, positions] for layer in self.queries])
        keys = torch.cat([layer[row, :, :frames] for layer in self.keys])
        with torch.autocast(queries.device.type, enabled=False):
            return (queries.float() @ keys.float().mT).softmax(2).cpu().numpy()


def accept_memories(layers: Iterable[Any]) -> None:
    """Makes the layers accept a `Memory` as well as a tensor. It is called once, when the model is built."""
    for layer in layers:
        # As a partial, it would make torch 2.11 compile each layer apart.
        layer.encoder_attn.forward = MethodType(_cross_attention, layer.encoder_attn)


def alignment_heads(config: Any, listed: list[list[int]] | None) -> dict[int, list[int]]:
    """By layer, the heads of the cross-attention that follow the speech. Without a list, all in the upper half."""
    layers = config.decoder_layers
    heads = config.decoder_attention_heads
    # A distilled model may have kept the list of a model with more layers.
    if not listed or any(layer >= layers or head >= heads for layer, head in listed):
        return {layer: list(range(heads)) for layer in range(layers // 2, layers)}
    by_layer: dict[int, list[int]] = {}
    for layer, head in listed:
        by_layer.setdefault(layer, []).append(head)
    return by_layer


def _cross_attention(attention: Any, hidden_states: Tensor, key_value_states: Any = None, **options: Any) -> Any:
    if isinstance(key_value_states, Memory):
        return key_value_states.attend(attention, hidden_states), None
    return type(attention).forward(attention, hidden_states, key_value_states=key_value_states, **options)


def _queries(attention: Any, hidden: Tensor) -> Tensor:
    """The queries, scaled before the product as in Whisper's own code."""
    return _split(attention.q_proj(hidden) * attention.scaling, attention)


def _split(states: Tensor, attention: Any) -> Tensor:
    """[rows, positions, width] -> [rows, heads, positions, width of a head]"""
    return states.unflatten(2, (attention.num_heads, -1)).transpose(1, 2).contiguous()
