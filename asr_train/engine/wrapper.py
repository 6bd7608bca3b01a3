"""The one module that an engine wraps, and what is done to the model's blocks before that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr_train.audio.rounded_shapes import with_rounded_shape
from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.engine.config import EngineConfig
from asr_train.models.contract import Recogniser
from asr_train.models.cpu_products import gains_from_onednn, use_onednn

Slot = tuple[nn.Module, str]  # a module, and the name of one of its own parameters


class AutocastWrapper(nn.Module):
    """All computation enters here. A call that goes past DDP's wrapper gives a wrong gradient, and no error."""

    def __init__(self, model: Recogniser, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.compute_dtype = dtype
        self.in_step = True  # false for validation, sampling and the memory probe, which run the blocks as they are

    def forward(self, compute: Callable[[Recogniser], Any], device: str) -> Any:
        # A step uses each weight once. Caching its cast would keep that in memory, even in a recomputed block.
        enabled = self.compute_dtype != torch.float32
        with torch.autocast(device, self.compute_dtype, enabled, cache_enabled=not self.in_step):
            return compute(self.model)

    @staticmethod
    def arguments(compute: Callable[[Recogniser, Batch], Any], batch: Batch, device: torch.device) -> tuple[Any, str]:
        """The batch travels in a closure, out of reach of wrappers that cast their inputs to half precision."""
        on_device = batch.to(device)
        return lambda model: compute(model, on_device), device.type


def adapt_blocks(root: AutocastWrapper, config: EngineConfig) -> None:
    """Replaces each block's forward rather than wrapping the block, so that weights keep their names."""
    for block in root.model.blocks():
        forward = block.forward
        if config.compile and getattr(block, "compiles", True):
            forward = private_apis.compiled_for_any_shape(forward, config.compile_backend)
        if config.activation_checkpointing:
            forward = partial(checkpoint, forward, use_reentrant=False)
        if root.model.skips_parameters:
            forward = partial(_using_every_parameter, block, forward)
        if forward != block.forward:
            block.forward = partial(_adapted_in_a_step, root, forward, block.forward)


def _adapted_in_a_step(root: AutocastWrapper, adapted: Any, plain: Any, *args: Any, **kwargs: Any) -> Any:
    if root.in_step:
        return adapted(*args, **kwargs)
    return plain(*args, **kwargs)


def _using_every_parameter(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives unused parameters a gradient of zero, so that all ranks reduce the same tensors.

    The zero is made before the block runs, so its backward pass comes after the block's, and the gradients are
    completed in one order on every rank. ZeRO-2 packs them as they come, and would otherwise add unlike ones.
    """
    zero: Any = sum(weight.flatten()[:0].sum() for weight in block.parameters() if weight.requires_grad)
    output = forward(*args, **kwargs)
    if isinstance(output, tuple):
        return (output[0] + zero, *output[1:])
    return output + zero


def slots(parent: nn.Module) -> dict[Slot, nn.Parameter]:
    return {
        (module, key): weight
        for module in parent.modules()
        for key, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    }


def choose_kernels(model: nn.Module, device: torch.device) -> None:
    """Has the model's plain layers compute in the way that is fastest on this device."""
    if device.type == "cuda":
        _round_convolutions(model)
    elif gains_from_onednn():
        use_onednn(model)


def _round_convolutions(model: nn.Module) -> None:
    """For a GPU: has every plain convolution pad its input to one of a few shapes."""
    for module in model.modules():
        plain = type(module).forward in (nn.Conv1d.forward, nn.Conv2d.forward)
        if plain and module.padding_mode == "zeros" and module.padding != "valid":
            module.forward = partial(_with_rounded_shape, module, module.forward)


def _with_rounded_shape(convolution: Any, forward: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or maps.ndim != len(convolution.kernel_size) + 2:
        return forward(maps)
    frames = maps.shape[2]
    if convolution.padding != "same":
        reach = convolution.dilation[0] * (convolution.kernel_size[0] - 1) + 1
        frames = (frames + 2 * convolution.padding[0] - reach) // convolution.stride[0] + 1
    return forward(with_rounded_shape(maps))[: len(maps), :, :frames]


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, buffer.to(device))


def widen_on_use(model: nn.Module, compute_dtype: torch.dtype) -> None:
    """Lets weights be stored in a dtype that their layer cannot compute with, by casting them for each call.

    Autocast covers matrix products in its own dtype; it does not cover fp32 training, or norms on a CPU.
    """
    for module in model.modules():
        has_weights = bool(list(module.parameters(recurse=False)))
        if has_weights and (compute_dtype == torch.float32 or _has_no_matrix(module)):
            module.forward = partial(_with_fp32_weights, module, module.forward)


def widen_norms(model: nn.Module) -> None:
    """Stores in float32 the weights that autocast does not cover."""
    for module in filter(_has_no_matrix, model.modules()):
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.float()


def _has_no_matrix(module: nn.Module) -> bool:
    return all(weight.ndim < 2 for weight in module.parameters(recurse=False))


def _with_fp32_weights(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    widened = {name: weight.float() for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)}
    with private_apis.replaced_parameters(module, widened):
        return forward(*args, **kwargs)
