"""Keeps ranks in step while each decodes for as long as it needs, with weights that are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

Gathering = Callable[[], AbstractContextManager[Any]]  # holds some weights whole while it is entered

_NOTHING = 2**31


class OnDemand:
    """Before each gathering, all ranks say which they want next, and all take part in the first of those.

    A rank that wanted another gives the weights up at once and asks again, so those that lag behind catch up.
    """

    def __init__(self) -> None:
        self.gatherings: dict[int, Gathering] = {}
        self.users = 0  # while there are any, a rank may be waiting for the others' help

    def add(self, gathering: Gathering, inner: bool = False) -> Gathering:
        """Returns a form that a rank may enter alone. All ranks must add the same ones, in the same order.

        An `inner` one is entered inside another. It goes first, so that no rank is asked for what it already holds.
        """
        number = len(self.gatherings) + 1
        if inner:
            number = -number
        self.gatherings[number] = gathering
        return partial(self._in_turn, number)

    def help_the_others(self) -> None:
        """Until none wants anything. It must come before any other collective."""
        if self.users:
            self._help_until(_NOTHING)

    @contextmanager
    def _in_turn(self, number: int) -> Iterator[Any]:
        self._help_until(number)
        with self.gatherings[number]() as gathered:
            yield gathered

    def _help_until(self, wanted: int) -> None:
        while True:
            first = torch.tensor(wanted)
            dist.all_reduce(first, dist.ReduceOp.MIN)
            if first == wanted:
                return
            with self.gatherings[int(first)]():
                pass


def around_calls(block: nn.Module, context: Gathering) -> ExitStack:
    """Runs each call of the block inside the context, until the result is closed. Later ones nest in earlier ones."""
    entered = ExitStack()
    hooks = ExitStack()

    def enter(*_: Any) -> None:
        entered.enter_context(context())

    hooks.enter_context(block.register_forward_pre_hook(enter))
    hooks.enter_context(block.register_forward_hook(lambda *_: entered.close(), prepend=True, always_call=True))
    return hooks
