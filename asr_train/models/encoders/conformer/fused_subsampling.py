"""The first two convolutions of the plain subsampling as one function, for float32 on a CPU.

The maps between the two are the model's largest tensor. Here they stay in the cache, a few rows at a time, and are
computed again for the backward pass. Its matrix products are twice as fast as oneDNN's strided gradients.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask
from asr_train.models.cpu_products import linear_gradients

_VALUES_IN_CACHE = 1 << 18


def can_fuse(features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> bool:
    if not features.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    return second.groups == 1 and first.weight.dtype == second.weight.dtype == torch.float32


def two_convolutions(features: Tensor, frames: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """[rows, frames, bins] -> [rows, channels, frames, bins], with the mask and the ReLU between the two.

    `frames` has the lengths after the first.
    """
    assert first.bias is not None and second.bias is not None
    opening = torch.cat([first.weight.flatten(1).T, first.bias[None]])  # [10, channels]
    # Copies, since a sharding engine may free the weights themselves before the backward pass.
    kernel = second.weight.clone(memory_format=torch.channels_last)
    bias = second.bias.clone()
    return _TwoConvolutions.apply(_patches(features, frames), opening, kernel, bias, second.stride[0])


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
    @staticmethod
    def forward(context: Any, patches: Tensor, opening: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        context.save_for_backward(patches, opening, kernel)
        context.stride = stride
        values_in_a_row = patches[0, ..., 0].numel() * len(kernel)
        context.rows = max(1, _VALUES_IN_CACHE // values_in_a_row)
        outputs = []
        for part in patches.split(context.rows):
            maps = _first_maps(part, opening).permute(0, 3, 1, 2)
            outputs.append(F.conv2d(maps, kernel, bias, (stride, 2)))
        return torch.cat(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        patches, opening, kernel = context.saved_tensors
        channels = len(kernel)
        for_outputs = gradients[0].permute(0, 2, 3, 1).contiguous()  # [rows, frames, bins, channels]
        flat_kernel = kernel.permute(0, 2, 3, 1).flatten(1).contiguous()  # [channels, 9 * channels]
        for_opening = torch.zeros_like(opening)
        for_kernel = torch.zeros_like(flat_kernel)
        for part, incoming in zip(patches.split(context.rows), for_outputs.split(context.rows), strict=True):
            maps = _first_maps(part, opening)
            windows = maps.unfold(1, 3, context.stride).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3)
            flat_windows = windows.reshape(-1, 9 * channels)
            for_windows, for_flat_kernel = linear_gradients(incoming.flatten(0, 2), flat_windows, flat_kernel)
            for_kernel += for_flat_kernel
            for_maps = _summed_into_maps(for_windows.unflatten(0, incoming.shape[:3]), maps, context.stride)
            for_maps = torch.ops.aten.threshold_backward(for_maps, maps, 0)
            for_opening.addmm_(part.flatten(0, 2).T, for_maps.flatten(0, 2))
        for_kernel = for_kernel.view(channels, 3, 3, channels).permute(0, 3, 1, 2).contiguous()
        for_bias = for_outputs.flatten(0, 2).sum(0)
        return None, for_opening, for_kernel, for_bias, None


def _first_maps(patches: Tensor, opening: Tensor) -> Tensor:
    """[rows, frames, bins, channels]: the first convolution's output after its ReLU."""
    return (patches.flatten(0, 2) @ opening).relu_().view(*patches.shape[:3], -1)


def _summed_into_maps(for_windows: Tensor, maps: Tensor, stride: int) -> Tensor:
    """Adds the gradients of the 3 x 3 windows, [rows, frames, bins, 9 * channels], to the places that they read."""
    rows, frames, bins, _ = for_windows.shape
    for_windows = for_windows.view(rows, frames, bins, 3, 3, -1)
    for_maps = torch.zeros_like(maps)
    for time in range(3):
        lines = for_maps[:, time : time + stride * frames : stride]
        lines[:, :, : 2 * bins].view(rows, frames, bins, 2, -1).add_(for_windows[:, :, :, time, :2])
        lines[:, :, 2 : 2 * bins + 1 : 2].add_(for_windows[:, :, :, time, 2])
    return for_maps
