"""Frozen linear layers whose weights are held in 16, 8 or 4 bits."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.bitsandbytes import import_bitsandbytes
from asr_train.models.contract import Recogniser
from asr_train.models.cpu_products import linear
from asr_train.models.deferred import Fetch, fetcher, place

Widen = Callable[[], Tensor]  # gives a quantised matrix in the dtype that it computes in

_LARGEST_INT8 = 127
_NF4_BLOCK = 64  # weights with one scale
_READ_WEIGHTS_DIRECTLY = ("WavLMAttention", "MultiheadAttention")  # without calling their linear layers


def quantise(model: Recogniser, kind: str, dtype: torch.dtype, device: torch.device) -> dict[Tensor, Fetch]:
    """Quantises the frozen linear layers of the blocks. Their weights become empty; the result has their old values."""
    originals = {}
    for layer in _frozen_layers(model):
        weight = layer.weight
        originals[weight] = fetcher(weight)
        layer.widened_weight = _QUANTISERS[kind](originals[weight]().to(device, torch.float32), dtype)
        layer.forward = MethodType(_forward, layer)
        weight.data = torch.empty(0, 0, dtype=dtype, device=device)
        vars(weight).pop("fetch_value", None)
    return originals


def cast_once(model: Recogniser, dtype: torch.dtype, device: torch.device) -> dict[Tensor, Fetch]:
    """Stores those layers as autocast would cast them for each product, which so stays the same."""
    originals = {layer.weight: fetcher(layer.weight) for layer in _frozen_layers(model)}
    for weight in originals:
        place(weight, device, dtype)
    return originals


def _frozen_layers(model: Recogniser) -> list[Any]:
    uses = Counter[Any](weight for _, weight in model.named_parameters(remove_duplicate=False))
    parents = [module for block in model.blocks() for module in block.modules()]
    calling = [parent for parent in parents if type(parent).__name__ not in _READ_WEIGHTS_DIRECTLY]
    layers = [child for parent in calling for child in parent.children() if type(child) is nn.Linear]
    return [layer for layer in layers if not layer.weight.requires_grad and uses[layer.weight] == 1]


def _as_int8(matrix: Tensor, dtype: torch.dtype) -> Widen:
    """Each row has its own scale."""
    scales = matrix.abs().amax(1, keepdim=True).clamp_min(1e-12) / _LARGEST_INT8
    levels = (matrix / scales).round_().to(torch.int8)
    return lambda: (levels * scales).to(dtype)


def _as_nf4(matrix: Tensor, dtype: torch.dtype) -> Widen:
    """QLoRA's NormalFloat, whose 16 levels are quantiles of a normal distribution."""
    functions = import_bitsandbytes("functional")
    packed, state = functions.quantize_4bit(matrix.to(dtype).contiguous(), blocksize=_NF4_BLOCK, quant_type="nf4")
    return partial(functions.dequantize_4bit, packed, state)


_QUANTISERS = {"int8": _as_int8, "nf4": _as_nf4}


@torch.compiler.disable
def _forward(layer: Any, input: Tensor) -> Tensor:
    outputs = _Product.apply(input, layer.widened_weight)
    if layer.bias is None:
        return outputs
    return outputs + layer.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """The backward pass widens the matrix again. Autograd would keep the wide one, and nothing would be saved."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, widen: Widen) -> Tensor:
        context.widen = widen
        matrix = widen()
        return linear(inputs.to(matrix.dtype), matrix, None)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.widen(), None
