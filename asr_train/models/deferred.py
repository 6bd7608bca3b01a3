"""Weights that take no memory until they are placed, so that no rank has to hold a whole model.

A deferred parameter has its shape, a single NaN for all its values, and a function that fetches the real ones. It
stays on the CPU, not on the meta device, because libraries move new weights, such as adapters, to its device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Fetch = Callable[[], Tensor]  # gives a weight's value, in any dtype; it may be mapped from a file
Block = TypeVar("Block", bound=nn.Module)

_DEFERRING = ContextVar("deferring", default=False)


@contextmanager
def deferring(on: bool = True) -> Iterator[None]:
    """Models that are built inside it must be placed before they compute."""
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


def fetcher(weight: Tensor) -> Fetch:
    """Of the value that the weight has now, whatever is assigned to it later."""
    return getattr(weight, "fetch_value", None) or weight.data.detach


def value_of(weight: Tensor) -> Tensor:
    return fetcher(weight)().to(weight.dtype)


def assign(weight: Tensor, fetch: Fetch) -> None:
    if hasattr(weight, "fetch_value"):
        defer(weight, fetch)
    else:
        weight.detach().copy_(fetch())


def place(weight: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Gives any parameter its value, in memory of its own."""
    weight.data = fetcher(weight)().to(device, dtype, copy=hasattr(weight, "fetch_value")).contiguous()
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
