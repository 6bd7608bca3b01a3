"""Faster float32 linear layers and attention on AMD's CPUs with AVX-512.

torch leaves matrix products to MKL, which is only half as fast there as oneDNN. It has no setting to choose. But it
gives convolutions to oneDNN, and a linear layer is a convolution with a kernel of 1.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asr_train.audio.rounded_shapes import rounded, rounded_down

_FEWEST_MULTIPLICATIONS = 1 << 22  # below this, a call of oneDNN costs more than it saves
_SHORTEST_SIDE = 32
_FEWEST_FRAMES = 64  # each call copies the weight into oneDNN's layout


@cache
def gains_from_onednn() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(model: nn.Module) -> None:
    """Has oneDNN compute the model's plain linear layers. No other model in the process changes."""
    for module in model.modules():
        is_replaced = "forward" in vars(module)
        if type(module).forward is nn.Linear.forward and not is_replaced:
            module.forward = MethodType(_linear, module)  # a partial would make torch 2.11 compile each block apart


def _linear(layer: Any, input: Tensor) -> Tensor:
    """[..., in] -> [..., out]. The argument has torch's name, which a caller may use."""
    return _by_onednn(input, layer.weight, layer.bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by whichever library is faster here."""
    if input.is_cpu and not torch.compiler.is_compiling() and gains_from_onednn():
        return _by_onednn(input, weight, bias)
    return F.linear(input, weight, bias)


def _by_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(input, weight):
        return F.linear(input, weight, bias)
    if bias is not None:
        bias = bias.contiguous()  # oneDNN would misread its strides
    outputs = _OneDnnLinear.apply(input.flatten(0, -2), weight, bias)
    return outputs.unflatten(0, input.shape[:-1])


class _OneDnnLinear(torch.autograd.Function):
    """[frames, in] -> [frames, out]. A convolution's own backward pass would be no faster than MKL.

    oneDNN compiles and keeps code for each new shape, so it is given only a few different counts of frames.
    """

    @staticmethod
    def forward(context: Any, frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        trains_weight = context.needs_input_grad[1]
        context.save_for_backward(weight, frames if trains_weight else None)
        return _product(frames, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (incoming,) = gradients
        weight, frames = context.saved_tensors
        needs_frames, needs_weight, needs_bias = context.needs_input_grad
        for_frames = for_weight = for_bias = None
        is_differentiated = torch.is_grad_enabled()  # as for a gradient penalty, which oneDNN's results would miss
        if needs_frames and is_differentiated:
            for_frames = incoming @ weight
        elif needs_frames:
            for_frames = _product(incoming, weight.T.contiguous(), None)
        if needs_weight and is_differentiated:
            for_weight = incoming.T @ frames
        elif needs_weight:
            for_weight = _weight_gradient(incoming, frames, weight)
        if needs_bias:
            for_bias = incoming.sum(0)
        return for_frames, for_weight, for_bias


def linear_gradients(incoming: Tensor, frames: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of [frames, in] and of the weight [out, in], from that of the output [frames, out]."""
    if gains_from_onednn() and _suits_onednn(frames, weight):
        return _product(incoming, weight.T.contiguous(), None), _weight_gradient(incoming, frames, weight)
    return incoming @ weight, (frames.T @ incoming).T


def _product(frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[frames, in] and [out, in] -> [frames, out]"""
    count, width = frames.shape
    padding = rounded(count) - count
    if padding:
        frames = torch.cat([frames, frames.new_zeros(padding, width)])
    # Detached, it is no view, so the caller may change it in place.
    return _convolved(frames, weight, bias)[:count].detach()


def _convolved(frames: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same product for just this count of frames."""
    maps = frames.contiguous().view(1, -1, 1, frames.shape[1])
    maps = maps.permute(0, 3, 1, 2)  # channels last, which oneDNN reads in place
    outputs = torch.mkldnn_convolution(maps, weight[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return outputs[0, :, :, 0].T


class OneDnnAttention(TorchFunctionMode):
    """Within it, oneDNN computes attention without a mask. It is for decoding windows that all have one length."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is not F.scaled_dot_product_attention or not _is_plain_attention(arguments, options):
            return function(*arguments, **options)
        queries, keys, values = arguments
        scaled = queries * (options.get("scale") or queries.shape[3] ** -0.5)
        heads = []
        for query, key, value in zip(scaled.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True):
            weights = _convolved(query, key.contiguous()).softmax(1)
            heads.append(_convolved(weights, value.T.contiguous()))
        return torch.stack(heads).unflatten(0, queries.shape[:2])


def _is_plain_attention(arguments: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """The arguments are [rows, heads, frames, width] of queries, keys and values."""
    is_set = [torch.is_tensor(value) or bool(value) for name, value in options.items() if name != "scale"]
    if len(arguments) != 3 or any(is_set) or torch.is_grad_enabled() or not gains_from_onednn():
        return False
    return _suits_onednn(arguments[0][0, 0], arguments[1][0, 0].contiguous())


def _weight_gradient(incoming: Tensor, frames: Tensor, weight: Tensor) -> Tensor:
    """[frames, out] and [frames, in] -> [out, in]. The last few frames are left to MKL, which needs no padding."""
    most = rounded_down(len(frames))
    gradient, _ = torch.ops.aten.mkldnn_linear_backward_weights(
        incoming[:most].to_mkldnn(), frames[:most].to_mkldnn(), weight, False
    )
    return gradient.addmm_(incoming[most:].T, frames[most:])


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether the product is a large one in float32. What is small, or wrong, is left to torch."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if inputs.is_nested or inputs.layout != torch.strided:  # torch's TransformerEncoder nests its input in evaluation
        return False
    if any(torch.func.debug_unwrap(each) is not each for each in (inputs, weight)):  # under vmap or the like
        return False
    if inputs.dtype != torch.float32 or weight.dtype != torch.float32:
        return False
    if inputs.ndim < 2 or weight.shape[1:] != inputs.shape[-1:] or not weight.is_contiguous():
        return False
    frames = inputs.shape[:-1].numel()
    if frames < _FEWEST_FRAMES or min(weight.shape) < _SHORTEST_SIDE:
        return False
    return frames * weight.numel() >= _FEWEST_MULTIPLICATIONS
