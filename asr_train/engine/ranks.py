"""This process among the others, and how they keep in step while each decodes with sharded weights."""

import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from asr_train.core.errors import UserError
from asr_train.engine.launch import free_port, require_processes
from asr_train.engine.machine import require_reachable_host, require_working_gpu

T = TypeVar("T")

# Hangs are the watchdog's to catch: it knows what a rank is doing, and dumps the stacks.
_NO_TIMEOUT = timedelta(days=7)
_HARMLESS_WARNINGS = (
    r"`(broadcast_buffers|torch.distributed.\w+)` is deprecated",  # within our libraries
    "Grad strides do not match bucket view",  # they differ only along a dimension of size 1
    r"FSDP2-wrapped module \(FSDP(Deep)?Subsampling\) returned a view",  # which nothing writes to
)


class Ranks:
    def __init__(self, cpu: bool, needs_group: bool = False) -> None:
        """`needs_group`: the sharding engines need a process group even for one process."""
        warnings.filterwarnings("ignore", "|".join(_HARMLESS_WARNINGS))
        require_reachable_host()
        if needs_group and "LOCAL_RANK" not in os.environ:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
            os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        if cpu:
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # or it is "cpu:0"
            os.environ["DS_ACCELERATOR"] = "cpu"  # Accelerate may import DeepSpeed, which would warn on standard output
        elif "LOCAL_RANK" in os.environ:
            # With gloo beside NCCL, host values are summed without waiting for the device, and offloading works.
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            if not dist.is_initialized():
                dist.init_process_group("cuda:nccl,cpu:gloo", timeout=_NO_TIMEOUT)
        state = PartialState(cpu=cpu, timeout=_NO_TIMEOUT)
        self.rank: int = state.process_index
        self.count: int = state.num_processes
        self.device: torch.device = state.device
        self.on_demand = OnDemand()
        require_processes(self.count)
        if not cpu:
            require_working_gpu(self.device)
            self._connect_gpus()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.count > 1:
            self.on_demand.help_the_others()
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        self.on_demand.help_the_others()
        if self.count > 1:
            return gather_object([value])
        return [value]

    def from_main(self, value: Any) -> Any:
        return self.gather(value)[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. All ranks get its result, or raise its UserError."""
        outcome: T | UserError | None = None
        if self.is_main:
            try:
                outcome = work()
            except UserError as error:
                outcome = UserError(str(error))
        shared = self.from_main(outcome)
        if isinstance(shared, UserError):
            raise shared
        return shared

    def barrier(self) -> None:
        self.sum(torch.zeros(1))  # on the host: NCCL's barrier would also drain the device's queue

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()

    def _connect_gpus(self) -> None:
        if self.count == 1:
            return
        gpus = set(self.gather((socket.gethostname(), str(torch.cuda.get_device_properties(self.device).uuid))))
        if len(gpus) < self.count:
            raise UserError(
                f"{self.count} processes would share {len(gpus)} GPU(s). Start one for each GPU, or show them more: "
                "see CUDA_VISIBLE_DEVICES, and gpu_ids in the launcher's config file."
            )
        # NCCL connects in its first operation, which must be one of all ranks. Ours may be a transfer between two.
        self.sum(torch.zeros(1, device=self.device))


def close_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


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
