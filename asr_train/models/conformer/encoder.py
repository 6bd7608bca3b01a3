"""The Conformer encoder. Padding is masked before every convolution, and no layer uses batch statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import Dropout, FeedForward, SelfAttention, rotary_angles
from asr_train.models.experts import imbalance


class Subsampling(nn.Module):
    """Halves time until `subsampling` is reached, and frequency at least twice."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels, bins = config.subsampling_channels, config.mel_bins
        self.time_strides = {2: (2, 1), 4: (2, 2), 8: (2, 2, 2)}[config.subsampling]
        self.stages = nn.ModuleList()
        for stride in self.time_strides:
            separable = config.separable_subsampling and len(self.stages) > 0
            inputs, groups = channels if self.stages else 1, channels if separable else 1
            stage = nn.Sequential(nn.Conv2d(inputs, channels, 3, (stride, 2), padding=1, groups=groups))
            self.stages.append(stage.append(nn.Conv2d(channels, channels, 1)) if separable else stage)
            bins = (bins + 1) // 2
        self.output = nn.Linear(channels * bins, config.width)

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        """[rows, frames, bins] -> [rows, frames / subsampling, width]"""
        maps = features[..., None].permute(0, 3, 1, 2)  # channels last, which is the faster layout
        for stage, stride in zip(self.stages, self.time_strides, strict=True):
            frames = (frames + stride - 1) // stride
            maps = stage(maps).contiguous(memory_format=torch.channels_last)
            maps = maps.mul_(length_mask(frames, maps.shape[2])[:, None, :, None].to(maps.dtype)).relu_()
        return self.output(maps.permute(0, 2, 3, 1).flatten(2))


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.inner_norm, self.output = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        gated = F.glu(self.gate(self.norm(states))) * mask[..., None]
        # [rows, frames, width] is already a channels-last [rows, width, 1, frames], so nothing is copied.
        mixed = self.depthwise(gated[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)
        return self.output(F.silu(self.inner_norm(mixed)))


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
        self.first_feed_forward = FeedForward(config.width, config.feed_forward, config.dropout)
        self.attention = SelfAttention(config.width, config.heads)
        self.convolution = Convolution(config.width, config.kernel)
        sizes = config.width, config.feed_forward, config.dropout
        self.second_feed_forward = MixtureOfExperts(config) if config.experts > 1 else FeedForward(*sizes)
        self.norm, self.dropout = nn.LayerNorm(config.width), Dropout(config.dropout)

    def forward(self, states: Tensor, angles: Tensor, mask: Tensor, dropped: bool) -> tuple[Tensor, Tensor | None]:
        """-> the new states, and with experts [rows] of the balancing loss."""
        if dropped:  # still called, so that sharded ranks stay in step
            return states.clone(), None
        states = states.add(self.dropout(self.first_feed_forward(states)), alpha=0.5)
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
