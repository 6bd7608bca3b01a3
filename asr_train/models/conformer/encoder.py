"""The Conformer encoder. Padding is masked before every convolution, and no layer uses batch statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import Dropout, FeedForward, SelfAttention, rotary_angles
from asr_train.models.conformer.subsampling import Subsampling
from asr_train.models.experts import imbalance


class Depthwise(nn.Conv2d):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, width, (1, kernel), groups=width)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, frames, width] is already a channels-last [rows, width, frames, 1], so nothing is copied.

        With time as the height rather than the width, a CPU's backward pass is three times as fast.
        """
        maps, padding = states[:, :, None].permute(0, 3, 1, 2), (self.kernel_size[1] // 2, 0)
        return (
            F.conv2d(maps, self.weight.mT, self.bias, padding=padding, groups=self.groups)
            .permute(0, 2, 3, 1)
            .squeeze(2)
        )


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.depthwise = Depthwise(width, kernel)
        self.inner_norm, self.output = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        gated = F.glu(self.gate(self.norm(states))) * mask[..., None]
        return self.output(F.silu(self.inner_norm(self.depthwise(gated))))


class MixtureOfExperts(nn.Module):
    """Each frame goes to its likeliest experts. None has a capacity, so a frame's result depends on no other."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.chosen = config.experts_per_frame
        self.router = nn.Linear(config.width, config.experts, bias=False)
        sizes = config.width, config.feed_forward, config.dropout
        self.experts = nn.ModuleList(FeedForward(*sizes) for _ in range(config.experts))

    def forward(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """-> the new states, and [rows] of the balancing loss."""
        logits, frames = self.router(states), states.flatten(0, 1)
        gates, choices = logits.float().softmax(-1).flatten(0, 1).topk(self.chosen)
        mixed = torch.zeros_like(frames)
        for number, expert in enumerate(self.experts):
            places, ranks = torch.where((choices == number) & mask.flatten()[:, None])
            if len(places):
                mixed = mixed.index_add(
                    0, places, (expert(frames[places]) * gates[places, ranks, None]).to(mixed.dtype)
                )
        return mixed.view_as(states), imbalance(logits, mask, self.chosen)


class EncoderBlock(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        sizes = config.width, config.feed_forward, config.dropout
        self.first_feed_forward = FeedForward(*sizes) if config.macaron else None
        self.attention = SelfAttention(config.width, config.heads) if config.self_attention else None
        self.convolution = Convolution(config.width, config.kernel)
        self.second_feed_forward = MixtureOfExperts(config) if config.experts > 1 else FeedForward(*sizes)
        self.norm, self.dropout = nn.LayerNorm(config.width), Dropout(config.dropout)

    def forward(self, states: Tensor, angles: Tensor, mask: Tensor, dropped: bool) -> tuple[Tensor, Tensor | None]:
        """-> the new states, and with experts [rows] of the balancing loss."""
        if dropped:  # still called, so that sharded ranks stay in step
            return states.clone(), None
        if self.first_feed_forward:
            states = states.add(self.dropout(self.first_feed_forward(states)), alpha=0.5)
        if self.attention:
            states = states + self.dropout(self.attention(states, angles, mask))
        states = states + self.dropout(self.convolution(states, mask))
        second = self.second_feed_forward
        change, balance = second(states, mask) if isinstance(second, MixtureOfExperts) else (second(states), None)
        return self.norm(states.add(self.dropout(change), alpha=0.5)), balance


class Encoder(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.config = config
        self.subsampling, self.dropout = Subsampling(config), Dropout(config.dropout)
        self.layers = nn.ModuleList(EncoderBlock(config) for _ in range(config.layers))

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """-> states [rows, frames / subsampling, width], the mask of the real ones, and [rows] of balancing loss."""
        config = self.config
        # Unscaled, the audio is at first drowned by the blocks' own outputs, and CTC takes thrice as long to align.
        states = self.dropout(self.subsampling(features, frames) * config.width**0.5)
        mask = length_mask(-(-frames // config.subsampling), states.shape[1])
        angles = rotary_angles(torch.arange(states.shape[1], device=states.device), config.width // config.heads)
        balances = features.new_zeros(len(features))
        for layer in self.layers:
            dropped = self.training and config.layer_drop > 0 and torch.rand(()).item() < config.layer_drop
            states, balance = layer(states, angles, mask, dropped)
            if balance is not None:
                balances = balances + balance / len(self.layers)
        return states, mask, balances
