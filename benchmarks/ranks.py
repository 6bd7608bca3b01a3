"""Starts ranks on this machine by forking, which saves each the seconds of importing torch."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from asr_train.engine.launch import free_port

os.environ["OMP_NUM_THREADS"] = "1"
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["asr_train.cli.training", "torch._dynamo", "torch.utils.tensorboard"])


def start_ranks(count: int, function: Callable[..., None], *arguments: Any) -> list[BaseProcess]:
    """Each leads a process group, so that it can be killed with its loader workers."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks: list[BaseProcess] = []
    for rank in range(count):
        variables = shared | {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}
        ranks.append(_SERVER.Process(target=_rank, args=(function, arguments, variables)))
        ranks[-1].start()
    return ranks


def _rank(function: Callable[..., None], arguments: tuple[Any, ...], variables: dict[str, object]) -> None:
    os.setpgid(0, 0)
    os.environ.update({key: str(value) for key, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    function(*arguments)
