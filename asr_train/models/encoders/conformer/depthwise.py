"""The Conformer's depthwise convolution over time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.rounded_shapes import with_rounded_shape


class Depthwise(nn.Conv2d):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, width, (1, kernel), groups=width)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, frames, width] -> the same"""
        assert self.bias is not None
        if torch.compiler.is_dynamo_compiling():  # false in an export, which must have plain operators
            return _operator(states, self.weight.to(states.dtype), self.bias.to(states.dtype))
        return _convolve(states, self.weight, self.bias)


def _convolve(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolves with time as the height rather than the width, which makes a CPU's backward pass thrice as fast."""
    maps = F.conv2d(_as_maps(states), weight.mT, bias, padding=(weight.shape[3] // 2, 0), groups=len(weight))
    return _as_states(maps, states)


def _as_maps(states: Tensor) -> Tensor:
    """[rows, frames, width] -> [rows, width, frames, 1], which is then channels-last without a copy."""
    return with_rounded_shape(states[:, :, None].permute(0, 3, 1, 2))


def _as_states(maps: Tensor, like: Tensor) -> Tensor:
    states = maps.permute(0, 2, 3, 1).squeeze(2)
    if states.is_cpu:
        return states
    return states[: like.shape[0], : like.shape[1]]


# inductor compiles a convolution's gradient again for each length. It does not look inside these two operators.


@torch.library.custom_op("asr_train::depthwise", mutates_args=())
def _operator(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _convolve(states, weight, bias).contiguous()


@torch.library.custom_op("asr_train::depthwise_gradients", mutates_args=())
def _gradients(incoming: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for_maps, for_weight, for_bias = torch.ops.aten.convolution_backward(
        _as_maps(incoming),
        _as_maps(states),
        weight.mT,
        bias_sizes=[len(weight)],
        stride=[1, 1],
        padding=[weight.shape[3] // 2, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=len(weight),
        output_mask=[True, True, True],
    )
    return _as_states(for_maps, states).contiguous(), weight.new_empty(weight.shape).copy_(for_weight.mT), for_bias


def _gradient_shapes(incoming: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return states.new_empty(states.shape), weight.new_empty(weight.shape), weight.new_empty(len(weight))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


_operator.register_fake(lambda states, _weight, _bias: states.new_empty(states.shape))
_operator.register_autograd(lambda ctx, incoming: _gradients(incoming, *ctx.saved_tensors), setup_context=_save_inputs)
_gradients.register_fake(_gradient_shapes)
