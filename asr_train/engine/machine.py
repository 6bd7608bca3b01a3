"""Finds what is wrong with a machine's GPUs or network before a run meets it, and says what to do."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import torch

from asr_train.core.errors import UserError

_FIRST_GPU = Path("/dev/nvidia0")


def unusable_gpu() -> str | None:
    """Why torch will not use a GPU that this machine has."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.cuda.device_count():  # the driver counts them without CUDA
        return (
            f"This machine has a GPU, but its driver cannot start CUDA {torch.version.cuda}, which this torch is built "
            "for. Update the driver, or install a torch for the CUDA version that `nvidia-smi` shows"
        )
    if _FIRST_GPU.exists() and not torch.backends.cuda.is_built():
        return "This machine has a GPU, but this torch is built for the CPU alone. Install one with CUDA"
    return None


def require_working_gpu(device: torch.device) -> None:
    """A torch that has no kernels for a GPU still lists it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device}: {cause}. Free that GPU if it is in use, install a "
            "torch that supports it, or choose the device cpu."
        ) from error


def require_reachable_host() -> None:
    """gloo tells the other machines the address of this one's name. Many systems give that name a loopback address."""
    environment = os.environ
    several_machines = int(environment.get("WORLD_SIZE", 1)) > int(environment.get("LOCAL_WORLD_SIZE", 2**31))
    main = environment.get("MASTER_ADDR", "localhost")
    if not several_machines or "GLOO_SOCKET_IFNAME" in environment or main in ("localhost", "127.0.0.1", "::1"):
        return
    address = "127.0.0.1"  # what gloo falls back on if the name is unknown
    with suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
    if ip_address(address).is_loopback:
        interfaces = ", ".join(name for name in psutil.net_if_addrs() if not name.startswith("lo"))
        raise UserError(
            f"This machine's name, {socket.gethostname()}, stands for {address}, where the other machines cannot reach "
            f"it. Set GLOO_SOCKET_IFNAME on each machine to the interface that connects them. Here: {interfaces}."
        )
