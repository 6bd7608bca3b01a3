"""Every use of a private name of torch, transformers, Accelerate and DeepSpeed.

A library may change any of these without notice. Each function has a test of its own in
tests/core/test_private_apis.py, and ruff refuses private names in other modules.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# torch


def multiply_all(tensors: Sequence[Tensor], factor: float) -> None:
    """In place, in one fused kernel on a GPU."""
    torch._foreach_mul_(list(tensors), factor)


def lerp_all(starts: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Moves each of `starts` towards its end, in place, in one fused kernel on a GPU."""
    torch._foreach_lerp_(list(starts), list(ends), weight)


def cpu_has_bf16_units() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


def cpu_has_bf16_instructions() -> bool:
    """Whether bf16 is computed as such, which need not be faster than fp32 without the units for it."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def is_cpu_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError, so only its wording tells."""
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def forward_hook_tables(module: nn.Module) -> list[Any]:
    """The ordered dictionaries in which the module keeps its forward hooks, by the hook's ID."""
    return [module._forward_pre_hooks, module._forward_hooks]


@contextmanager
def replaced_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Lets the module compute with other tensors as its own parameters. Plain assignment would cut their graph."""
    table: Any = module._parameters
    before = {name: table[name] for name in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(before)


def keep_ddp_buckets(ddp: Any) -> None:
    """Stops DistributedDataParallel from regrouping its gradient buckets after the first step."""
    ddp.reducer = _ReducerWithFixedBuckets(ddp.reducer)


class _ReducerWithFixedBuckets:
    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def compiled_for_any_shape(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """By default, sizes that happen to be equal in the first call are taken to be equal always.

    The limit of compilations is raised too, as it is shared by all blocks of a class, with and without a mask.
    """
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    compiled = torch.compile(function, dynamic=True, backend=backend)
    return shapes.patch(use_duck_shape=False)(torch._dynamo.config.patch(recompile_limit=32)(compiled))


def initialise_fsdp(root: Any) -> None:
    """Does the set-up that FSDP2 leaves to the first forward pass, so that weights can be gathered before one."""
    root._get_fsdp_state()._lazy_init()


# transformers


def block_class_names(network: Any) -> set[str]:
    """The classes of the repeated blocks of a transformers model."""
    return set(network._no_split_modules)


def use_default_implementations(config: Any) -> None:
    """Forgets the attention and experts that a stored config asks for, which may be kernels on the Hub."""
    config._attn_implementation = config._experts_implementation = None


def share_attention(config: Any, sub_configs: Iterable[Any]) -> None:
    """Gives the model's attention to its parts that transformers has left without one. They would mask no padding."""
    for each in sub_configs:
        if each._attn_implementation is None:
            each._attn_implementation = config._attn_implementation


def auto_class_accepts(auto_class: Any, config: Any) -> bool:
    """Whether a class such as AutoModelForCTC has an architecture for this config."""
    return type(config) in auto_class._model_mapping


def output_frames(network: Any, input_frames: int) -> int:
    """How many frames a CTC model or a transducer makes of so many features or samples."""
    count = getattr(network, "_get_subsampling_output_length", None) or network._get_feat_extract_output_lengths
    return int(count(torch.tensor([input_frames])))


# Accelerate


@contextmanager
def fresh_shared_state(*state_classes: Any) -> Iterator[None]:
    """Each of Accelerate's state classes has one state for the whole process. This empties it, and puts it back."""
    before = [dict(each._shared_state) for each in state_classes]
    for each in state_classes:
        each._shared_state.clear()
    try:
        yield
    finally:
        for each, state in zip(state_classes, before, strict=True):
            each._shared_state.clear()
            each._shared_state.update(state)


# DeepSpeed


def gather_as_one_unit(block: Any) -> None:
    """Has ZeRO-3 gather all of a block's weights together, whichever of its parts then run."""
    block._z3_leaf = True


def link_zero_optimizer_state(zero_optimizer: Any) -> None:
    """Lets ZeRO-1 and 2 find each weight's part of the flat optimizer state, which they leave to the first step."""
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def zero_span(weight: Any) -> range:
    """Under ZeRO-1 and 2, the places in the flattened weight whose master and optimizer state this rank has."""
    if weight._hp_mapping is None:
        return range(0)
    address = weight._hp_mapping.lp_fragment_address
    return range(address.start, address.start + address.numel)


def zero_master_part(zero_optimizer: Any, weight: Any, state: str | None) -> Tensor:
    """A view of this rank's part of a weight's fp32 master or optimizer state. The public functions give copies."""
    if hasattr(weight, "ds_tensor"):
        return zero_optimizer._get_fp32_opt_state_partition(weight, False, state)[0]
    if weight._hp_mapping is None:
        return torch.empty(0)
    return weight._hp_mapping.get_hp_fragment(state)


def disable_shared_memory_collectives(deepspeed: Any) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
