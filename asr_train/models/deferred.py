"""Weights that take no memory until they are placed, so that no rank has to hold a whole model.

A deferred parameter has its shape, a single NaN for all its values, and a function that fetches the real ones. It
stays on the CPU, not on the meta device, because libraries move new weights, such as adapters, to its device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Fetch = Callable[[], Tensor]  # gives a weight's value, in any dtype; it may be mapped from a file
Block = TypeVar("Block", bound=nn.Module)

_DEFERRING = ContextVar("deferring", default=False)


@contextmanager
def deferring(on: bool = True) -> Iterator[None]:
    """Defers the weights of the models that are built inside it. They must be placed before they compute."""
    token = _DEFERRING.set(on)
    try:
        yield
    finally:
        _DEFERRING.reset(token)


def is_deferring() -> bool:
    return _DEFERRING.get()


def defer(weight: Any, fetch: Fetch) -> None:
    weight.data = torch.full((), torch.nan).expand(weight.shape)
    weight.fetch_value = fetch


def is_deferred(weight: Tensor) -> bool:
    return "fetch_value" in vars(weight)


def fetcher(weight: Tensor) -> Fetch:
    """A function that gives the value which the weight has now, whatever is assigned to it later."""
    return vars(weight).get("fetch_value") or weight.data.detach


def value_of(weight: Tensor) -> Tensor:
    return fetcher(weight)().to(weight.dtype)


def assign(weight: Tensor, fetch: Fetch) -> None:
    if is_deferred(weight):
        defer(weight, fetch)
    else:
        weight.detach().copy_(fetch())


def place(weight: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Gives any parameter its value, in memory of its own."""
    weight.data = fetcher(weight)().to(device, dtype, copy=is_deferred(weight)).contiguous()
    vars(weight).pop("fetch_value", None)


def deferrable(build: Callable[[], Block]) -> Block:
    """A block with random weights. Deferred, it is built again from the same generator state when they are fetched."""
    state = torch.get_rng_state()
    block = build()
    if not is_deferring():
        return block
    unfetched: dict[str, Tensor] = {}

    def fetch(name: str) -> Tensor:
        if name not in unfetched:
            with torch.random.fork_rng(devices=()):
                torch.set_rng_state(state)
                unfetched.update(build().named_parameters())
        return unfetched.pop(name).detach()

    for name, weight in block.named_parameters():
        defer(weight, partial(fetch, name))
    return block


def deferred_network(auto_class: Any, config: Any, stored: Mapping[str, Tensor] | None, **options: Any) -> Any:
    """A transformers model whose matrices are deferred, and its loading info, as `from_pretrained` gives them.

    transformers is given stand-ins that hold one value each. Where each ends up tells which stored tensor a parameter
    has, after all renaming and tying. If it does more than rename and join the matrices, the result is None.
    Without `stored`, the caller assigns every weight.
    """
    with torch.random.fork_rng(devices=()), torch.device("meta"):
        empty = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if stored is None:
        stored = {key: torch.zeros((), dtype=each.dtype).expand(each.shape) for key, each in empty.state_dict().items()}
    stand_ins = _StandIns()
    generator_state = torch.get_rng_state()
    given = {}
    for key, tensor in stored.items():
        if _is_matrix(tensor):
            given[key] = stand_ins.add(_value_for(tensor), tensor.shape, partial(stored.__getitem__, key))
        else:
            given[key] = tensor.clone()
    with stand_ins:
        network, info = type(empty).from_pretrained(None, config=empty.config, state_dict=given, **options)
    new = absent_weights(info)
    first_names = {weight: name for name, weight in reversed(network.state_dict(keep_vars=True).items())}
    for weight, name in first_names.items():
        fetch = stand_ins.fetcher(weight)
        if fetch and isinstance(weight, nn.Parameter):
            defer(weight, fetch)
        elif fetch:
            weight.data = fetch().to(weight.dtype, copy=True)
        elif _is_matrix(weight) and name not in new:
            torch.set_rng_state(generator_state)
            return None
    return network, info


def absent_weights(loading_info: Mapping[str, Any]) -> set[str]:
    """The weights that `from_pretrained` found missing from its source, or of another shape there."""
    mismatched = {entry[0] for entry in loading_info["mismatched_keys"]}
    return mismatched.union(loading_info["missing_keys"])


class _StandIns(TorchFunctionMode):
    """The stand-ins of one network. While it is entered, joining some gives another, as a layer's experts need."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[int, torch.Size], tuple[Tensor, Fetch]] = {}  # the tensor keeps its address in use

    def add(self, value: Tensor, shape: torch.Size, fetch: Fetch) -> Tensor:
        self._known[value.data_ptr(), shape] = value, fetch
        return value.expand(shape)

    def fetcher(self, tensor: Tensor) -> Fetch | None:
        _, fetch = self._known.get((tensor.data_ptr(), tensor.shape), (None, None))
        return fetch

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        fetchers: list[Any] = []
        if function in (torch.cat, torch.stack) and args:
            fetchers = [self.fetcher(part) for part in args[0]]
        if not (fetchers and all(fetchers)):
            return function(*args, **options)

        def apply(parts: list[Tensor]) -> Any:
            return function(parts, *args[1:], **options)

        shape = apply([part.to("meta") for part in args[0]]).shape
        value = torch.stack([part[(0,) * part.ndim] for part in args[0]]).sum()
        return self.add(value, shape, lambda: apply([fetch() for fetch in fetchers]))


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and tensor.numel() > 0


def _value_for(matrix: Tensor) -> Tensor:
    """The sum of a row, since transformers ties two stored matrices only if they are equal."""
    return matrix[len(matrix) // 2].float().sum()
