"""Measuring and releasing memory, and recognising that it has run out."""

import gc
import os
import resource
import sys
from pathlib import Path

import psutil
import torch

from asr_train.core import private_apis
from asr_train.engine.ranks import Ranks

# Of the free memory, for a whole copy of a model. A host has other users, and kills a process that takes too much.
_SHARE_FOR_WHOLE_WEIGHTS = {"cuda": 1 / 3, "cpu": 1 / 10}
_DECODING_SHARE_OF_A_GPU = 1 / 8
DECODING_BYTES_ON_A_CPU = 400 << 20  # larger batches gain little there


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or private_apis.is_cpu_out_of_memory(error)


def release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak
    return peak * 1024


def free_bytes(device: torch.device) -> int:
    """What this rank can still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    used = psutil.Process().memory_info()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists():
        limit = container.read_text().strip()
        if limit.isdigit():
            free = min(free, int(limit) - used.rss * neighbours)
    share = free // neighbours
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        share = min(share, address_space - used.vms)
    return int(share)


def decoding_room(device: torch.device) -> int:
    """The bytes that a batch may fill in decoding. Ranks that share a corpus must all take the least of theirs.

    A transcript may turn on the rounding in its batch, so the free memory counts only if it is scarce.
    """
    room = DECODING_BYTES_ON_A_CPU
    if device.type == "cuda":
        room = int(_DECODING_SHARE_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory)
    free = max(free_bytes(device), 0)
    while room > free / 2:
        room //= 2
    return room


def shards_inference(setting: bool | str, whole_bytes: int, ranks: Ranks) -> bool:
    """Whether weights stay sharded where no gradient is taken. That changes no result. All ranks must call it."""
    if setting != "auto" or ranks.count == 1:
        return ranks.count > 1 and setting is True
    return ranks.any(whole_bytes > _SHARE_FOR_WHOLE_WEIGHTS[ranks.device.type] * free_bytes(ranks.device))
