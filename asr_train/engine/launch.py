"""What the launcher may decide, which is only how many processes run where."""

import os
import socket

import psutil
import torch
from accelerate.utils import check_cuda_p2p_ib_support

from asr_train.core.errors import UserError
from asr_train.engine.config import EngineConfig
from asr_train.engine.machine import unusable_gpu

# The launcher's flag, the variable it sets, the value that means "not set", and what to write instead.
_LAUNCHER_SETTINGS = (
    ("--mixed_precision", "ACCELERATE_MIXED_PRECISION", "no", "use_fp16=true or use_bf16=true"),
    ("--use_deepspeed", "ACCELERATE_USE_DEEPSPEED", "false", "deepspeed=zero2"),
    ("--use_fsdp", "ACCELERATE_USE_FSDP", "false", "fsdp=full"),
    ("--gradient_accumulation_steps", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1", "train.accum_grad=N"),
    ("--dynamo_backend", "ACCELERATE_DYNAMO_BACKEND", "no", "compile=true"),
    ("--use_megatron_lm", "ACCELERATE_USE_MEGATRON_LM", "false", "fsdp=full"),
)


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0))


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def wants_cpu(config: EngineConfig) -> bool:
    launched_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    if config.device == "cuda" and (launched_for_cpu or not torch.cuda.is_available()):
        cause = "the launcher was given --cpu" if launched_for_cpu else "torch finds no GPU"
        raise UserError(f"device=cuda, but {cause}. {unusable_gpu() or 'Mend that'}, or set device=cpu.")
    if config.device == "cpu" or launched_for_cpu:
        return True
    obstacle = unusable_gpu()
    if obstacle:
        raise UserError(f"{obstacle}. To train on the CPU instead, set device=cpu.")
    return not torch.cuda.is_available()


def take_over_from_launcher(config: EngineConfig, precision: str, accumulation: int | str) -> None:
    """Refuses launcher settings that contradict the config, and keeps Accelerate from acting on any of them."""
    ours = {
        "--mixed_precision": precision,
        "--gradient_accumulation_steps": str(accumulation),
        "--dynamo_backend": config.compile_backend if config.compile else "no",
    }
    for flag, variable, unset, remedy in _LAUNCHER_SETTINGS:
        given = os.environ.pop(variable, unset).lower()
        if given not in (unset, ours.get(flag)):
            conflict = ", which is the config's to choose"
            if flag in ours:
                conflict = f", but the config has {ours[flag]}"
            raise UserError(
                f"The launcher sets {flag} to {given}{conflict}. Remove it from the launcher's command and from its "
                f"config file, and set {remedy} instead."
            )
    os.environ.pop("ACCELERATE_USE_CPU", None)


def require_processes(started: int) -> None:
    """Accelerate starts a single process, and says nothing, when it is given --cpu and --num_processes."""
    asked = launched_processes()
    words = " ".join(psutil.Process(os.getppid()).cmdline()).replace("=", " ").replace("-", "_").split()
    if started == 1 and "launch" in words and "__num_processes" in words[:-1]:
        number = words[words.index("__num_processes") + 1]
        if number.isdigit():
            asked = max(asked, int(number))
    if asked != started:
        raise UserError(
            f"{asked} processes were asked for, but the launcher started {started}. "
            f"Use `accelerate launch --multi_gpu --num_processes {asked}` without --cpu; that works on CPUs too."
        )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def processes_to_launch(asked: int | None, device: str) -> int:
    """By default one for each GPU. A process that a launcher started launches no more."""
    if "LOCAL_RANK" in os.environ:
        return 1
    if asked:
        return asked
    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.device_count()
    return 1


def rank_environments(processes: int) -> list[dict[str, str]]:
    """The variables that make that many processes on this machine the ranks of one job."""
    shared = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    if not check_cuda_p2p_ib_support():  # Accelerate refuses such GPUs without these
        shared |= {name: os.environ.get(name, "1") for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
