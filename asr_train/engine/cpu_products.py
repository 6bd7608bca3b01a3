"""Faster float32 linear layers on AMD's CPUs with AVX-512.

torch leaves matrix products to MKL, which is only half as fast there as oneDNN. It has no setting to choose, but it
gives a linear layer to oneDNN if the input is in oneDNN's layout.
"""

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
    outputs = _OneDnnLinear.apply(inputs.flatten(0, -2), weight, layer.bias)
    return outputs.unflatten(0, inputs.shape[:-1])


class _OneDnnLinear(torch.autograd.Function):
    """[frames, in] -> [frames, out]. Autograd alone would keep the input twice, and the output too."""

    @staticmethod
    def forward(context: Any, frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, trains_weight, trains_bias = context.needs_input_grad
        context.is_trained = trains_weight or trains_bias
        context.has_bias = bias is not None
        context.save_for_backward(weight, frames if context.is_trained else None)
        outputs = torch.ops.aten.mkldnn_linear(_for_onednn(frames), weight, bias)
        return _from_onednn(outputs, len(frames))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, frames = context.saved_tensors
        incoming = _for_onednn(gradients[0])
        for_frames = for_weight = for_bias = None
        if context.needs_input_grad[0]:
            shape = len(incoming), weight.shape[1]
            padded = torch.ops.aten.mkldnn_linear_backward_input(shape, incoming, weight)
            for_frames = _from_onednn(padded, len(gradients[0]))
        if context.is_trained:
            for_weight, for_bias = torch.ops.aten.mkldnn_linear_backward_weights(
                incoming, _for_onednn(frames), weight, context.has_bias
            )
        if not context.has_bias:
            for_bias = None
        return for_frames, for_weight, for_bias


def _for_onednn(frames: Tensor) -> Tensor:
    """The frames in oneDNN's layout, padded to one of a few counts, since it compiles code for each new shape."""
    padding = rounded(len(frames)) - len(frames)
    if padding:
        frames = F.pad(frames, (0, 0, 0, padding))
    return frames.to_mkldnn()


def _from_onednn(padded: Tensor, count: int) -> Tensor:
    """The first `count` frames. A slice would be a view, which the caller may not change in place."""
    return padded.to_dense().resize_(count, padded.shape[1])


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
