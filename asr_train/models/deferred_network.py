"""Builds a transformers model whose matrices are deferred."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asr_train.models.deferred import Fetch, defer


def deferred_network(auto_class: Any, config: Any, stored: Mapping[str, Tensor] | None, **options: Any) -> Any:
    """As `from_pretrained` with its loading info, or None if transformers does more than rename and join the matrices.

    It is given stand-ins that hold one value each. Where each ends up tells which stored tensor a parameter has,
    after all of its renaming and tying. Without `stored`, the caller assigns every weight.
    """
    with torch.random.fork_rng(devices=()), torch.device("meta"):
        empty = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if stored is None:
        stored = {key: torch.zeros((), dtype=each.dtype).expand(each.shape) for key, each in empty.state_dict().items()}
    stand_ins = _StandIns()
    state = torch.get_rng_state()
    given = {
        key: stand_ins.add(_value_for(tensor), tensor.shape, partial(stored.__getitem__, key))
        if _is_matrix(tensor)
        else tensor.clone()
        for key, tensor in stored.items()
    }
    with stand_ins:
        network, found = type(empty).from_pretrained(None, config=empty.config, state_dict=given, **options)
    new = {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}
    weights = {weight: name for name, weight in reversed(network.state_dict(keep_vars=True).items())}
    for weight, name in weights.items():
        fetch = stand_ins.fetcher(weight)
        if fetch and isinstance(weight, nn.Parameter):
            defer(weight, fetch)
        elif fetch:
            weight.data = fetch().to(weight.dtype, copy=True)
        elif _is_matrix(weight) and name not in new:
            torch.set_rng_state(state)
            return None
    return network, found


class _StandIns(TorchFunctionMode):
    """While it is entered, joining stand-ins gives another one. transformers joins a layer's experts in that way."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[int, torch.Size], tuple[Tensor, Fetch]] = {}  # the tensor keeps its address in use

    def add(self, value: Tensor, shape: torch.Size, fetch: Fetch) -> Tensor:
        self._known[value.data_ptr(), shape] = value, fetch
        return value.expand(shape)

    def fetcher(self, tensor: Tensor) -> Fetch | None:
        return self._known.get((tensor.data_ptr(), tensor.shape), (None, None))[1]

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def apply(first: Any) -> Any:
            return function(first, *args[1:], **kwargs or {})

        fetchers: list[Any] = list(map(self.fetcher, args[0])) if function in (torch.cat, torch.stack) and args else []
        if not (fetchers and all(fetchers)):
            return function(*args, **kwargs or {})
        shape = apply([part.to("meta") for part in args[0]]).shape
        value = torch.stack([part[(0,) * part.ndim] for part in args[0]]).sum()
        return self.add(value, shape, lambda: apply([fetch() for fetch in fetchers]))


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and tensor.numel() > 0


def _value_for(matrix: Tensor) -> Tensor:
    """The sum of a row, since transformers ties two stored matrices only if they are equal."""
    return matrix[len(matrix) // 2].float().sum()
