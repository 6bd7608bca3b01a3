"""A model of one's own: a stack of convolutions with CTC. See README.md."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train import api


@dataclass(frozen=True)
class ConvCtcConfig(api.ModelConfig):
    width: int = 128
    layers: int = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.conv = nn.LayerNorm(width), nn.Conv1d(width, width, 5, padding=2)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        # Padding is zeroed, so that a clip's result does not depend on the rest of its batch.
        return states + F.gelu(self.conv((self.norm(states) * mask[..., None]).mT).mT)


class ConvCtc(api.Recogniser):
    config_class = ConvCtcConfig

    def __init__(self, config: ConvCtcConfig, tokenizer: api.Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.blank = len(tokenizer)
        self.stem = nn.Conv1d(40, config.width, 3, stride=2, padding=1)
        self.layers = nn.ModuleList(Block(config.width) for _ in range(config.layers))
        self.head = nn.Linear(config.width, len(tokenizer) + 1)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (api.frame_count(samples) + 1) // 2 >= tokens + repeats

    def counts(self, batch: api.Batch) -> dict[str, Tensor]:
        return {"ctc": batch.token_lengths.clamp_min(1)}

    def losses(self, batch: api.Batch) -> dict[str, api.Term]:
        return {"ctc": api.Term(api.ctc_sums(*self.ctc_scores(batch), batch, self.blank))}

    def ctc_scores(self, batch: api.Batch) -> tuple[Tensor, Tensor]:
        frames = api.frame_count(batch.lengths)
        features = api.normalised(api.filterbanks(batch.waveforms, 40), batch.on_device(frames))
        states, frames = self.stem(features.mT).mT, (frames + 1) // 2
        for layer in self.layers:
            states = layer(states, api.length_mask(batch.on_device(frames), states.shape[1]))
        return self.head(states).float().log_softmax(-1), frames
