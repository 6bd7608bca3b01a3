"""Builds a transformers model whose matrices are deferred."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.models.deferred import defer


def deferred_network(auto_class: Any, config: Any, stored: Mapping[str, Tensor] | None, **options: Any) -> Any:
    """As `from_pretrained` with its loading info, or None if transformers has to rearrange the stored weights.

    It is given stand-ins that hold one value each. Where each ends up tells which stored tensor a parameter has,
    after all of its renaming and tying. Without `stored`, the caller assigns every weight.
    """
    with torch.random.fork_rng(devices=()), torch.device("meta"):
        empty = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if stored is None:
        stored = {key: torch.zeros((), dtype=each.dtype).expand(each.shape) for key, each in empty.state_dict().items()}
    given = {key: _stand_in(tensor) for key, tensor in stored.items()}
    keys = {(tensor.data_ptr(), tensor.shape): key for key, tensor in given.items() if _is_matrix(tensor)}
    state = torch.get_rng_state()
    network, found = type(empty).from_pretrained(None, config=empty.config, state_dict=dict(given), **options)
    new = {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}
    weights = {weight: name for name, weight in reversed(network.state_dict(keep_vars=True).items())}
    for weight, name in weights.items():
        key = keys.get((weight.data_ptr(), weight.shape))
        if key and isinstance(weight, nn.Parameter):
            defer(weight, partial(stored.__getitem__, key))
        elif key:
            weight.data = stored[key].to(weight.dtype, copy=True)
        elif _is_matrix(weight) and name not in new:
            torch.set_rng_state(state)
            return None
    return network, found


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and tensor.numel() > 0


def _stand_in(tensor: Tensor) -> Tensor:
    """Its value is the sum of a row, since transformers ties two stored matrices only if they are equal."""
    if not _is_matrix(tensor):
        return tensor.clone()
    return tensor[len(tensor) // 2].float().sum().expand(tensor.shape)
