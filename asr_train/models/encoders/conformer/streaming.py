"""The Conformer for streams. No frame sees beyond the end of its chunk."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.audio.features import HOP, running_normalised
from asr_train.core.batch import Batch
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.models.encoders.base import StreamingEncoder
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.encoder import ConformerEncoder, Past
from asr_train.models.layers import rotary_angles
from asr_train.models.outputs import Encoded

_WHOLE = 1 << 30  # a chunk that holds any clip


class StreamingConformerEncoder(ConformerEncoder, StreamingEncoder):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config)
        self.frame_samples = config.subsampling * HOP
        self.left = max(1, round(config.chunks.left_ms / self.frame_ms))
        self.history = self.subsampling.history
        strides = self.subsampling.time_strides
        # A convolution of stride 2 sees nothing after its own two frames. One of stride 1 sees one more.
        ahead = sum(math.prod(strides[:place]) for place, stride in enumerate(strides) if stride == 1)
        self.delay = math.ceil(ahead / config.subsampling)

    def forward(self, batch: Batch) -> Encoded:
        if self.training:
            return self._encode(batch, self._drawn_chunks(batch))
        return self._encode(batch)

    def masked(self, batch: Batch, chunk: int) -> Encoded:
        return self._encode(batch, torch.full((len(batch.rows),), chunk))

    def first_state(self, like: Tensor) -> list[Tensor]:
        config = self.config
        shapes: list[tuple[int, ...]] = [
            (config.mel_bins + 1,),  # the sums of the running mean
            (self.history, config.mel_bins),  # the latest features
            (self.left,),  # which positions of the attention's caches are filled
        ]
        for _ in range(config.layers):
            shapes.append((config.kernel - 1, config.width))
            if config.self_attention:
                shapes.append((self.left, 2 * config.width))
        return [like.new_zeros(like.shape[0], *shape) for shape in shapes]

    def step(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        config = self.config
        sums, history, is_filled, *caches = state
        features, sums = running_normalised(features, sums, config.normalise_each_bin)
        features = torch.cat([history, features], 1)
        frames = features.new_full(features.shape[:1], features.shape[1], dtype=torch.long)
        states = self._after_history(features, frames) * self.subsampling.scale
        length = states.shape[1]
        size = len(caches) // config.layers
        is_filled = F.pad(is_filled, (0, length), value=1.0)  # 0 for the part of the caches that is still empty
        visible = is_filled > 0
        pasts = [Past(*caches[first : first + size]) for first in range(0, len(caches), size)]
        # Attention depends only on distances, so positions can count from the oldest frame in the cache.
        angles = rotary_angles(torch.arange(self.left + length, device=states.device), config.width // config.heads)
        for layer, past in zip(self.layers, pasts, strict=True):
            states, _ = layer(states, angles, visible[:, self.left :], False, visible, past)
        caches = [each for past in pasts for each in (past.gated, past.keys_and_values) if each is not None]
        return states, [sums, features[:, -self.history :], is_filled[:, length:], *caches]

    def _subsample(self, features: Tensor, frames: Tensor) -> Tensor:
        return self._after_history(F.pad(features, (0, 0, self.history, 0)), frames + self.history)

    def _after_history(self, features: Tensor, frames: Tensor) -> Tensor:
        """The subsampled states after the history. They come `delay` frames late, so none depends on later audio."""
        states = self.subsampling(features, frames)
        first = self.history // self.config.subsampling
        if self.delay == 0:
            return states[:, first:]
        return states[:, first - self.delay : -self.delay]

    def _drawn_chunks(self, batch: Batch) -> Tensor:
        """[rows]: a chunk size in frames. Each clip's own seed decides, so its batch does not matter."""
        settings = self.config.chunks
        seeds = [derive_seed(row.seed, "chunk") for row in batch.rows]
        for_whole, for_size = uniforms(np.array(seeds, np.uint64), 2).T
        milliseconds = settings.shortest_ms * (settings.longest_ms / settings.shortest_ms) ** for_size
        frames = np.rint(milliseconds / self.frame_ms).clip(1).astype(np.int64)
        return torch.from_numpy(np.where(for_whole < settings.whole_share, _WHOLE, frames))

    def _visible(self, mask: Tensor, chunks: Tensor) -> Tensor:
        places = torch.arange(mask.shape[1], device=mask.device)
        sizes = chunks[:, None]
        starts = (places // sizes * sizes)[:, :, None]  # of each frame's chunk
        is_near = (places >= starts - self.left) & (places < starts + sizes[:, :, None])
        return mask[:, None] & (is_near | ~mask[:, :, None])  # padding must see something too, or it would be NaN
