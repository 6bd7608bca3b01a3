"""A run changes settings that belong to the whole process. This module puts them back when the run ends."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from asr_train.core import private_apis
from asr_train.engine.config import EngineConfig


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """The environment, the filters of warnings, Accelerate's state, the thread count and torch's generators."""
    environment = dict(os.environ)
    threads = torch.get_num_threads()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with (
            warnings.catch_warnings(),
            private_apis.fresh_shared_state(PartialState, AcceleratorState, GradientState),
            torch.random.fork_rng(gpus),
        ):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        torch.set_num_threads(threads)


class _WithoutCudnnAttention:
    """Turns the process's switch off for as long as any thread is inside it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.was_enabled = True

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                torch.backends.cuda.enable_cudnn_sdp(self.was_enabled)


_WITHOUT_CUDNN_ATTENTION = _WithoutCudnnAttention()


def unplanned_attention() -> AbstractContextManager[None]:
    """Newer GPUs prefer cuDNN's attention, which builds a plan for each new shape. In speech, most shapes are new."""
    return _WITHOUT_CUDNN_ATTENTION


@contextmanager
def configured_kernels(config: EngineConfig) -> Iterator[None]:
    """Makes the run independent of what its caller has chosen for torch."""
    backends: Any = torch.backends
    # torch has an older and a newer interface to these precisions, and refuses to read the older if they disagree.
    kinds = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    with ExitStack() as restore, torch.enable_grad(), unplanned_attention():
        for kind in kinds:
            restore.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = config.tf32
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        deterministic = torch.are_deterministic_algorithms_enabled()
        if config.deterministic or deterministic:  # the call imports the compiler, which takes a second
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            restore.callback(torch.use_deterministic_algorithms, deterministic, warn_only=warn_only)
            torch.use_deterministic_algorithms(config.deterministic)
        yield
