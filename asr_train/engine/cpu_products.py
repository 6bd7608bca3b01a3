"""Faster float32 matrix products on AMD's CPUs with AVX-512.

torch leaves them to MKL, which is only half as fast there as oneDNN, and has no setting to choose. So a run replaces
torch's two kernels. That is below autograd, and so serves every model and engine alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core import private_apis

_FEWEST_MULTIPLICATIONS = 1 << 22  # below this, a call of oneDNN costs more than it saves
_SHORTEST_SIDE = 32


def gains_from_onednn() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def onednn_products() -> Iterator[None]:
    own_mm, own_addmm = (torch.library.get_kernel(name, "CPU") for name in ("aten::mm", "aten::addmm"))

    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        if _suits(left, right):
            return _product(left, right)
        return own_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, added: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        if _suits(left, right) and not scales and added.shape == right.shape[1:] and added.dtype == right.dtype:
            return _product(left, right, added.contiguous())
        return own_addmm.call_boxed(keys, added, left, right, **scales)

    with private_apis.replaced_cpu_kernels({"mm": mm, "addmm": addmm}):
        yield


def _suits(left: Tensor, right: Tensor) -> bool:
    """What is small, or wrong, is left to torch."""
    return (
        left.ndim == right.ndim == 2
        and left.numel() * right.shape[1] >= _FEWEST_MULTIPLICATIONS
        and min(*left.shape, right.shape[1]) >= _SHORTEST_SIDE
        and left.shape[1] == right.shape[0]
        and left.dtype == right.dtype == torch.float32
        and left.device == right.device
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN compiles and keeps code for each new shape, so the side that counts a batch's frames is rounded."""
    if not (right.is_contiguous() or right.T.is_contiguous()):  # oneDNN is very slow with other strides
        right = right.contiguous()
    if left.T.is_contiguous() and bias is None:
        return _summed_over_frames(left.T, right.contiguous())
    rows = len(left)
    padding = -rows % _spacing(rows)
    if padding:
        left = F.pad(left, (0, 0, 0, padding))
    return private_apis.onednn_linear(left, right.T, bias)[:rows]


def _summed_over_frames(one: Tensor, other: Tensor) -> Tensor:
    """[frames, m] and [frames, n] -> [m, n], as for a weight's gradient."""
    if one.shape[1] > other.shape[1]:  # the first is copied, so it should be the narrower
        return _summed_over_frames(other, one).T.contiguous()
    most = len(one) - len(one) % _spacing(len(one))
    return private_apis.onednn_linear(one[:most].T, other[:most].T, None).addmm_(one[most:].T, other[most:])


def _spacing(frames: int) -> int:
    """A power of two that gives eight sizes from one power of two to the next."""
    return 1 << (frames.bit_length() - 4)
