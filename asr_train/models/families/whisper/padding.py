"""Lets a few dozen frames stand for the silence with which Whisper pads a clip to 30 s.

The silence cannot just be left out. At fixed places in it the encoder makes attention sinks, which take much of its own
attention and of the decoder's. So those frames are kept. The others are nearly alike, and one of each stretch is
computed, with a bias on its attention that makes it count for the whole stretch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.deferred import value_of

SINKS = 40
STRETCHES = 12
_SILENT_LEVEL = -0.6  # of the features, after speech of the usual loudness

Call = Callable[..., Tensor]  # takes a module and its arguments


class SparseRow(NamedTuple):
    """The frames that are computed for a clip: its own, and then those of the padding."""

    places: np.ndarray  # [frames]: in the window
    biases: np.ndarray  # [frames]: the logarithm of how many frames each stands for


class Padding(NamedTuple):
    """A batch's frames of padding."""

    silence: Tensor  # [1, window, width]: the first layer's input for a window without sound
    places: Tensor  # [frames of padding]: in the window
    slots: Tensor  # [frames of padding]: in the batch's states, flattened to [rows * frames, width]

    def written_into(self, states: Tensor, values: Tensor) -> Tensor:
        """[rows, frames, width] with [1, frames of padding, width] in the slots."""
        return states.flatten(0, 1).index_copy(0, self.slots, values[0].to(states.dtype)).view_as(states)

    def of(self, window: Tensor) -> Tensor:
        return window.index_select(1, self.places)


def sparse_row(frames: int, window: int, sinks: Sequence[int]) -> SparseRow:
    """The stretches grow with their distance from the clip, since some heads attend to what is near."""
    kept = np.array([place for place in sinks if place >= frames], np.int64)
    others = np.setdiff1d(np.arange(frames, window), kept)
    edges = np.unique(np.ceil(np.linspace(0, 1, STRETCHES + 1) ** 2 * len(others)).astype(np.int64))
    lengths = np.diff(edges)
    places = np.concatenate([np.arange(frames), kept, others[edges[:-1] + lengths // 2]])
    counts = np.concatenate([np.ones(frames + len(kept)), lengths])
    return SparseRow(places, np.log(counts, dtype=np.float32))


def attention_biases(rows: Sequence[SparseRow], size: int, batch: Batch) -> Tensor:
    """[rows, 1, 1, size]"""
    biases = np.full((len(rows), size), -np.inf, np.float32)
    for own, row in zip(biases, rows, strict=True):
        own[: len(row.biases)] = row.biases
    return batch.on_device(torch.from_numpy(biases))[:, None, None]


def with_padding(
    encoder: Any, states: Tensor, frames: Sequence[int], rows: Sequence[SparseRow], batch: Batch
) -> tuple[Tensor, Padding]:
    """Puts each row's frames of padding after its own `frames` in [rows, frames, width] of the first layer's input."""
    # A spare frame that nothing attends to, so that the same layers are called even if every clip fills its window.
    size = max(len(row.places) for row in rows) + 1
    places = [0]
    slots = [size - 1]
    for number, (own, row) in enumerate(zip(frames, rows, strict=True)):
        places += row.places[own:].tolist()
        slots += range(number * size + own, number * size + len(row.places))
    indices = batch.on_device(torch.tensor([places, slots], dtype=torch.int64))
    padding = Padding(_silent_window(encoder, nn.Module.__call__, states.device), *indices)
    states = F.pad(states, (0, 0, 0, size - states.shape[1]))
    return padding.written_into(states, padding.of(padding.silence)), padding


def accept_padding(first_layer: Any) -> None:
    """Makes the layer accept a `Padding`. It is called once, when the model is built."""
    first_layer.forward = partial(_first_layer, first_layer)


def _first_layer(layer: Any, states: Tensor, *arguments: Any, padding: Padding | None = None, **options: Any) -> Any:
    """Here the frames of padding attend to all of the silence: without their neighbours, none would become a sink."""
    states = type(layer).forward(layer, states, *arguments, **options)
    if padding is None:
        return states
    normed = layer.self_attn_layer_norm(padding.silence)
    attended, _ = layer.self_attn(padding.of(normed), key_value_states=normed)
    silent = padding.of(padding.silence) + attended
    silent = silent + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(silent))))
    return padding.written_into(states, silent)


@torch.no_grad()
def find_sinks(encoder: Any, device: torch.device) -> list[int]:
    """The places in a silent window whose states are the least like the others' in some layer.

    It takes one layer at a time to the device, so the weights may be deferred.
    """
    was_training = encoder.training
    encoder.eval()
    states = _silent_window(encoder, _call_with_values, device)
    first = states.shape[1] // 20  # the window's beginning is unusual too, but the clip lies there
    oddness = torch.zeros(states.shape[1] - first)
    for layer in encoder.layers:
        states = _call_with_values(layer, states, None)
        distances = (states[0, first:] - states[0, first:].median(0).values).norm(dim=1).cpu()
        oddness = oddness.maximum(distances / distances.median())
    encoder.train(was_training)
    return sorted((first + oddness.argsort(descending=True, stable=True)[:SINKS]).tolist())


def _call_with_values(module: nn.Module, inputs: Tensor, *arguments: Any) -> Tensor:
    values = {name: value_of(weight).to(inputs.device) for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, values, (inputs, *arguments))


def _silent_window(encoder: Any, call: Call, device: torch.device) -> Tensor:
    """[1, window, width]. The convolutions give the same for every frame but those at the edges."""
    features = torch.full((1, encoder.num_mel_bins, 8), _SILENT_LEVEL, device=device)
    states = F.gelu(call(encoder.conv2, F.gelu(call(encoder.conv1, features)))).transpose(1, 2)
    inner, last = states[:, 2:].split(1, 1)
    window = encoder.max_source_positions
    states = torch.cat([inner.expand(-1, window - 1, -1), last], 1)
    return states + call(encoder.embed_positions, torch.arange(window, device=device))
