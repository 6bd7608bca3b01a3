"""The convolutions that shorten the features for the Conformer's blocks, in a plain and a deep form."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.fused_subsampling import can_fuse, two_convolutions
from asr_train.models.layers import HiddenConvolution

# The strides in time of each stage, by `model.subsampling`.
_PLAIN_STRIDES = {2: (2, 1), 4: (2, 2), 8: (2, 2, 2)}
_DEEP_STRIDES = {2: (2, 1, 1, 1), 4: (2, 2, 1, 1), 8: (2, 2, 1, 2)}
_DEEP_FREQUENCY_STRIDES = (2, 2, 1, 2)
_RESIDUAL = 2  # the deep stage that keeps the shape of its maps


class Subsampling(nn.Module):
    """The usual two or three convolutions. They shorten time by `subsampling`, and each halves frequency."""

    compiles = False  # inductor fails on strided convolutions of a free length, and could fuse next to nothing here
    history = 8  # earlier frames of features that a stream must keep for it

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_channels
        bins = config.mel_bins
        self.time_strides = _PLAIN_STRIDES[config.subsampling]
        self.stages = nn.ModuleList()
        for number, stride in enumerate(self.time_strides):
            if number == 0:
                stage = nn.Sequential(nn.Conv2d(1, channels, 3, (stride, 2), padding=1))
            elif config.separable_subsampling:
                depthwise = nn.Conv2d(channels, channels, 3, (stride, 2), padding=1, groups=channels)
                stage = nn.Sequential(depthwise, nn.Conv2d(channels, channels, 1))
            else:
                stage = nn.Sequential(nn.Conv2d(channels, channels, 3, (stride, 2), padding=1))
            self.stages.append(stage)
            bins = (bins + 1) // 2
        self.output = nn.Linear(channels * bins, config.width)
        # Without this scale, the blocks' own outputs drown the audio at first, and CTC takes thrice as long to align.
        self.scale = config.width**0.5

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        """[rows, frames, bins] -> [rows, frames / subsampling, width]"""
        maps = features[..., None].permute(0, 3, 1, 2)  # channels last, which is the faster layout
        first, second, *_ = (each for each in self.stages.modules() if isinstance(each, nn.Conv2d))
        fuses = can_fuse(features, first, second)
        for number, (stage, stride) in enumerate(zip(self.stages, self.time_strides, strict=True)):
            frames_before = frames
            frames = (frames + stride - 1) // stride
            if fuses and number == 0:
                continue
            if fuses and number == 1:
                maps = two_convolutions(features, frames_before, first, second)
            else:
                maps = stage(maps)
            maps = maps.contiguous(memory_format=torch.channels_last)
            if number + 1 < len(self.stages):  # only the next convolution could carry padding into a real frame
                maps = maps * length_mask(frames, maps.shape[2])[:, None, :, None].to(maps.dtype)
            maps = maps.relu()
        return self.output(maps.permute(0, 2, 3, 1).flatten(2))


class DeepSubsampling(nn.Module):
    """Four normalised convolutions over time and frequency.

    A convolution finds a formant at any height, so these learn from few speakers what the blocks need many for.
    """

    compiles = False  # as for `Subsampling`
    scale = 1.0  # its last norm has a learnt one
    history = 24

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_channels
        self.time_strides = _DEEP_STRIDES[config.subsampling]
        sizes = (1, (channels + 1) // 2, channels, channels, 2 * channels)
        bins = config.mel_bins
        self.stages = nn.ModuleList()
        for number, strides in enumerate(zip(self.time_strides, _DEEP_FREQUENCY_STRIDES, strict=True)):
            kind = HiddenConvolution if number else nn.Conv2d
            stage = kind(sizes[number], sizes[number + 1], 3, strides, padding=1)
            assert stage.bias is not None
            nn.init.kaiming_normal_(stage.weight)
            nn.init.zeros_(stage.bias)
            self.stages.append(stage)
            bins = -(-bins // strides[1])
        self.output = nn.Linear(sizes[-1] * bins, config.width)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        """[rows, frames, bins] -> [rows, frames / subsampling, width]"""
        maps = features[..., None]  # [rows, frames, bins, channels], which is the faster layout
        for number, (stage, stride) in enumerate(zip(self.stages, self.time_strides, strict=True)):
            frames = (frames + stride - 1) // stride
            found = stage(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
            if number:  # each frame by itself, so that neither padding nor later audio has a say
                found = F.layer_norm(found.flatten(2), (found.shape[2] * found.shape[3],)).view_as(found)
            if number == _RESIDUAL:
                maps = F.silu(found) + maps
            else:
                maps = F.silu(found)
            if number + 1 < len(self.stages):  # only the next convolution could carry padding into a real frame
                maps = maps * length_mask(frames, maps.shape[1])[:, :, None, None].to(maps.dtype)
        return self.norm(self.output(maps.flatten(2)))
