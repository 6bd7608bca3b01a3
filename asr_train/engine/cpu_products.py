"""Faster float32 linear layers on AMD's CPUs with AVX-512.

torch leaves matrix products to MKL, which is only half as fast there as oneDNN. It has no setting to choose, but it
gives a linear layer to oneDNN if the input is in oneDNN's layout.
"""

from contextlib import nullcontext as onednn_products  # noqa: F401  # BRIDGE
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.rounded_shapes import rounded

_FEWEST_MULTIPLICATIONS = 1 << 22  # below this, a call of oneDNN costs more than it saves
_SHORTEST_SIDE = 32


@cache
def gains_from_onednn() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(model: nn.Module) -> None:
    """Has oneDNN compute the model's plain linear layers. No other model in the process changes."""
    for module in model.modules():
        if type(module).forward is nn.Linear.forward:
            module.forward = partial(_linear, module)


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    """[..., in] -> [..., out]"""
    weight = layer.weight
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, layer.bias)
    frames = inputs.flatten(0, -2)
    count = len(frames)
    # oneDNN compiles and keeps code for each new shape, and nearly every batch has a new count of frames.
    padding = rounded(count) - count
    if padding:
        frames = F.pad(frames, (0, 0, 0, padding))
    # ZeRO-3 replaces F.linear with a function that knows no other layout.
    outputs = torch.ops.aten.mkldnn_linear(frames.to_mkldnn(), weight, layer.bias).to_dense()
    return outputs[:count].unflatten(0, inputs.shape[:-1])


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether the product is a large one in float32. What is small, or wrong, is left to torch."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if inputs.dtype != torch.float32 or weight.dtype != torch.float32:
        return False
    if inputs.ndim < 2 or weight.shape[1:] != inputs.shape[-1:] or not weight.is_contiguous():
        return False
    frames = inputs.shape[:-1].numel()
    return frames * weight.numel() >= _FEWEST_MULTIPLICATIONS and min(frames, *weight.shape) >= _SHORTEST_SIDE
