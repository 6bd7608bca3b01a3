"""An encoder of one's own, under asr_train's CTC and attention heads. See README.md."""

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from asr_train import api

MEL_BINS = 40
STACKED_FRAMES = 3


@dataclass(frozen=True)
class GatedConvConfig(api.HeadsConfig):
    width: int = 128
    layers: int = 6
    specaugment: api.SpecAugmentConfig = field(default_factory=lambda: api.SpecAugmentConfig(frequency_width=6))


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.conv = nn.Conv1d(width, 2 * width, 5, padding=2)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        # Padding is zeroed, so that a clip's result does not depend on the rest of its batch.
        inputs = self.norm(states) * mask[..., None]
        return states + self.dropout(F.glu(self.conv(inputs.mT).mT))


class GatedConvEncoder(api.Encoder):
    def __init__(self, config: GatedConvConfig) -> None:
        super().__init__()
        self.width = config.width
        self.front_end = api.FilterbankFrontEnd(MEL_BINS, config.specaugment)
        self.stem = nn.Conv1d(MEL_BINS, config.width, STACKED_FRAMES, stride=STACKED_FRAMES)
        self.layers = nn.ModuleList(Block(config.width, config.dropout) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, batch: api.Batch) -> api.Encoded:
        features = self.front_end(batch).states  # [rows, frames, bins], 0 in the padding
        states = self.stem(F.pad(features.mT, (0, STACKED_FRAMES - 1))).mT
        lengths = self.output_frames(batch.lengths)
        mask = api.length_mask(batch.on_device(lengths), states.shape[1])
        for layer in self.layers:
            states = layer(states, mask)
        return api.Encoded(self.norm(states), lengths)

    def output_frames(self, samples: Any) -> Any:
        return (api.frame_count(samples) + STACKED_FRAMES - 1) // STACKED_FRAMES

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)


class GatedConv(api.EncoderWithHeads):
    config_class = GatedConvConfig
    encoder_class = GatedConvEncoder
