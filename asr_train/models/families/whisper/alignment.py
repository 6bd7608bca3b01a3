"""How strongly Whisper's decoder attends to each frame while it writes each token."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor


class AlignmentHeads:
    """The few heads of the cross-attention that follow the speech. Without a list, all in the upper half serve."""

    def __init__(self, network: Any, listed: list[list[int]] | None) -> None:
        self.layers = network.model.decoder.layers
        self.count = network.config.decoder_attention_heads
        upper = range(len(self.layers) // 2, len(self.layers))
        self.by_layer: dict[int, list[int]] = defaultdict(list)
        # A distilled model may have kept the list of a model with more layers.
        is_valid = listed and all(layer < len(self.layers) and head < self.count for layer, head in listed)
        for layer, head in (listed or ()) if is_valid else ((layer, n) for layer in upper for n in range(self.count)):
            self.by_layer[layer].append(head)

    @contextmanager
    def recording(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Collects their queries and keys, as [rows, heads, positions or frames, width] for each layer."""
        queries: list[Tensor] = []
        keys: list[Tensor] = []

        def keep(into: list[Tensor], heads: list[int], _module: Any, _inputs: Any, output: Tensor) -> None:
            into.append(output.unflatten(2, (self.count, -1))[:, :, heads].transpose(1, 2))

        with ExitStack() as hooks:
            for layer, heads in self.by_layer.items():
                attention = self.layers[layer].encoder_attn
                hooks.enter_context(attention.q_proj.register_forward_hook(partial(keep, queries, heads)))
                hooks.enter_context(attention.k_proj.register_forward_hook(partial(keep, keys, heads)))
            yield queries, keys


def attention_weights(queries: Tensor, keys: Tensor) -> np.ndarray:
    """[heads, positions, width] and [heads, frames, width] -> [heads, positions, frames]"""
    with torch.autocast(queries.device.type, enabled=False):
        return (queries.float() @ keys.float().mT / queries.shape[2] ** 0.5).softmax(2).cpu().numpy()
