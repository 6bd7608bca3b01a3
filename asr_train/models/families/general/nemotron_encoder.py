"""Runs the layers of Nemotron's encoder: over whole clips that each have a chunk size, or on one chunk with a cache.

transformers takes one chunk size for a batch, and its caches are objects that change their shape, which no exported
graph can hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import length_mask


class Past(NamedTuple):
    """What a stream remembers. Its shapes never change, and it is all zeros at the start."""

    attention: Tensor  # [rows, 2 * layers, frames, width]: each layer's keys, and then its values
    convolutions: Sequence[Tensor]  # the last inputs of each, in the order of their calls
    frames: Tensor  # [rows]: how many of the attention's frames are real


def over_clips(encoder: Any, features: Tensor, mask: Tensor, frames: Tensor, chunks: Tensor) -> Tensor:
    """[rows, feature frames, bins] -> [rows, frames, width]. `frames` and `chunks` are [rows]."""
    states = encoder.subsampling(features, mask) * encoder.input_scale
    chunk_of_frame = torch.arange(states.shape[1], device=states.device) // chunks[:, None]
    chunks_back = chunk_of_frame[:, :, None] - chunk_of_frame[:, None]
    is_near = (chunks_back >= 0) & (chunks_back <= _chunks_remembered(encoder, chunks)[:, None, None])
    is_real = length_mask(frames, states.shape[1])
    sees = is_near & (is_real[:, None] | ~is_real[:, :, None])  # padding must see something, or it would be NaN
    positions = F.dropout(encoder.encode_positions(states), encoder.dropout_positions, encoder.training)
    states = F.dropout(states, encoder.dropout, encoder.training)
    for layer in encoder.layers:
        states = layer(states, attention_mask=sees[:, None], position_embeddings=positions)
    return states


def over_a_chunk(encoder: Any, features: Tensor, past: Past | None) -> tuple[Tensor, Past]:
    """[rows, feature frames, bins] of one whole chunk -> [rows, chunk, width], and what to remember after it."""
    convolutions = _ConvolutionCache(past.convolutions if past else ())
    states = encoder.subsampling(features, None, padding_cache=convolutions) * encoder.input_scale
    rows, chunk, width = states.shape
    remembered = _chunks_remembered(encoder, chunk) * chunk
    if past is None:
        nothing = states.new_zeros(rows, 2 * len(encoder.layers), remembered, width)
        past = Past(nothing, (), torch.zeros(rows, dtype=torch.long, device=states.device))
    attention = _AttentionCache(past.attention)
    sees = torch.arange(remembered + chunk, device=states.device) >= remembered - past.frames[:, None]
    positions = encoder.encode_positions(states, cached_frames=remembered)
    for layer in encoder.layers:
        states = layer(
            states,
            attention_mask=sees[:, None, None],
            position_embeddings=positions,
            cache=attention,
            padding_cache=convolutions,
        )
    frames = (past.frames + chunk).clamp(max=remembered)
    return states, Past(torch.stack(attention.kept, 1), convolutions.kept, frames)


def _chunks_remembered(encoder: Any, chunk: Any) -> Any:
    return (encoder.config.sliding_window - 1) // chunk


class _AttentionCache:
    """Serves the layers as a cache of transformers does."""

    def __init__(self, past: Tensor) -> None:
        self.past = past
        self.kept: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        return self._after_its_past(keys), self._after_its_past(values)

    def _after_its_past(self, new: Tensor) -> Tensor:
        """[rows, heads, chunk, size] -> [rows, heads, remembered + chunk, size]"""
        _, heads, chunk, _ = new.shape
        past = self.past[:, len(self.kept)].to(new.dtype)
        whole = torch.cat([past, new.transpose(1, 2).flatten(2)], 1)
        self.kept.append(whole[:, chunk:])
        return whole.unflatten(2, (heads, -1)).transpose(1, 2)


class _ConvolutionCache:
    """Gives each causal convolution its last inputs, where a whole clip has zeros before its start."""

    def __init__(self, past: Sequence[Tensor]) -> None:
        self.past = past
        self.kept: list[Tensor] = []

    def update(self, new: Tensor, name: str, convolution: Any) -> Tensor:
        """`new` is [rows, channels, frames, ...]."""
        reach = convolution.kernel_size[0] - 1
        if self.past:
            before = self.past[len(self.kept)]
        else:
            before = new.new_zeros(*new.shape[:2], reach, *new.shape[3:])
        whole = torch.cat([before, new], 2)
        self.kept.append(whole[:, :, new.shape[2] :])
        return whole
