"""The convolutions that shorten the features for the Conformer's blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask
from asr_train.models.encoders.conformer.config import ConformerConfig

_VALUES_IN_CACHE = 1 << 18


class Subsampling(nn.Module):
    """Halves time until `subsampling` is reached, and frequency at least twice."""

    compiles = False  # inductor fails on strided convolutions of a free length, and could fuse next to nothing here
    history = 8  # earlier frames of features that a stream must keep for it

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_channels
        bins = config.mel_bins
        self.time_strides = {2: (2, 1), 4: (2, 2), 8: (2, 2, 2)}[config.subsampling]
        self.stages = nn.ModuleList()
        for stride in self.time_strides:
            separable = config.separable_subsampling and len(self.stages) > 0
            inputs = channels if self.stages else 1
            groups = channels if separable else 1
            stage = nn.Sequential(nn.Conv2d(inputs, channels, 3, (stride, 2), padding=1, groups=groups))
            self.stages.append(stage.append(nn.Conv2d(channels, channels, 1)) if separable else stage)
            bins = (bins + 1) // 2
        self.output = nn.Linear(channels * bins, config.width)
        # Without this scale, the blocks' own outputs drown the audio at first, and CTC takes thrice as long to align.
        self.scale = config.width**0.5

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        """[rows, frames, bins] -> [rows, frames / subsampling, width]"""
        maps = features[..., None].permute(0, 3, 1, 2)  # channels last, which is the faster layout
        fused = self._can_fuse(features)
        for number, (stage, stride) in enumerate(zip(self.stages, self.time_strides, strict=True)):
            frames = (frames + stride - 1) // stride
            if fused and number == 0:
                maps = _patches(features, frames)
                continue
            maps = self._fused(maps) if fused and number == 1 else stage(maps)
            maps = maps.contiguous(memory_format=torch.channels_last)
            if number + 1 < len(self.stages):  # only the next convolution could carry padding into a real frame
                maps = maps * length_mask(frames, maps.shape[2])[:, None, :, None].to(maps.dtype)
            maps = maps.relu()
        return self.output(maps.permute(0, 2, 3, 1).flatten(2))

    def _can_fuse(self, features: Tensor) -> bool:
        first, second, *_ = (each for each in self.stages.modules() if isinstance(each, nn.Conv2d))
        in_fp32 = first.weight.dtype == second.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return features.is_cpu and in_fp32 and second.groups == 1 and not torch.compiler.is_compiling()

    def _fused(self, patches: Tensor) -> Tensor:
        first, second, *_ = (each for each in self.stages.modules() if isinstance(each, nn.Conv2d))
        assert first.bias is not None and second.bias is not None
        opening = torch.cat([first.weight.flatten(1).T, first.bias[None]])
        # Copies, since a sharding engine may free the weights themselves before the backward pass.
        kernel = second.weight.clone(memory_format=torch.channels_last)
        return _TwoConvolutions.apply(patches, opening, kernel, second.bias.clone(), self.time_strides[1])


def _patches(features: Tensor, frames: Tensor) -> Tensor:
    """[rows, frames + 2, bins + 2, 10] at half the rate: each 3 x 3 patch, and a 1 for the bias; 0 in all padding."""
    windows = F.pad(features, (1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)
    rows, length, bins = windows.shape[:3]
    patches = features.new_zeros(10, rows, length + 2, bins + 2)
    patches[:9, :, 1:-1, 1:-1] = windows.permute(3, 4, 0, 1, 2).flatten(0, 1)
    patches[9, :, 1:-1, 1:-1] = 1
    patches[:, :, 1:-1] *= length_mask(frames, length)[..., None]
    return patches.permute(1, 2, 3, 0)


class _TwoConvolutions(torch.autograd.Function):
    """The first two convolutions on a CPU, with the ReLU between them, a few rows at a time.

    The maps between the two are the model's largest tensor. Here they stay in the cache and are computed again for
    the backward pass, whose matrix products are also twice as fast as oneDNN's strided convolution gradients.
    """

    @staticmethod
    def forward(context: Any, patches: Tensor, opening: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(patches, opening, kernel)
        context.stride = stride
        context.rows = max(1, _VALUES_IN_CACHE // (patches[0, ..., 0].numel() * len(kernel)))
        parts = [
            F.conv2d(_maps(part, opening).permute(0, 3, 1, 2), kernel, bias, (stride, 2))
            for part in patches.split(context.rows)
        ]
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (patches, opening, kernel) = context.saved_tensors
        stride = context.stride
        output, channels = gradients[0].permute(0, 2, 3, 1).contiguous(), len(kernel)  # [rows, frames, bins, channels]
        flat_kernel = kernel.permute(0, 2, 3, 1).flatten(1)
        for_opening = torch.zeros_like(opening)
        for_kernel = kernel.new_zeros(9 * channels, channels)
        for part, incoming in zip(patches.split(context.rows), output.split(context.rows), strict=True):
            maps = _maps(part, opening)
            (rows, frames, bins, _) = incoming.shape
            windows = maps.unfold(1, 3, stride).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3)
            for_kernel.addmm_(windows.reshape(-1, 9 * channels).T, incoming.flatten(0, 2))
            spread = (incoming @ flat_kernel).view(rows, frames, bins, 3, 3, -1)
            for_maps = torch.zeros_like(maps)
            for time in range(3):
                lines = for_maps[:, time : time + stride * frames : stride]
                lines[:, :, : 2 * bins].view(rows, frames, bins, 2, -1).add_(spread[:, :, :, time, :2])
                lines[:, :, 2 : 2 * bins + 1 : 2].add_(spread[:, :, :, time, 2])
            for_maps = torch.ops.aten.threshold_backward(for_maps, maps, 0)
            for_opening.addmm_(part.flatten(0, 2).T, for_maps.flatten(0, 2))
        for_kernel = for_kernel.view(3, 3, channels, channels).permute(3, 2, 0, 1).contiguous()
        return None, for_opening, for_kernel, output.flatten(0, 2).sum(0), None


def _maps(patches: Tensor, opening: Tensor) -> Tensor:
    return (patches.flatten(0, 2) @ opening).relu_().view(*patches.shape[:3], -1)
