"""Imports bitsandbytes, and peft, which brings it along, without their fetching code."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from asr_train.core.errors import import_extra


def import_bitsandbytes(module: str) -> ModuleType:
    _import_without_kernels()
    return import_extra(f"bitsandbytes.{module}", "nf4")


def import_peft() -> ModuleType:
    _import_without_kernels()
    return import_extra("peft", "pretrained")


def _import_without_kernels() -> None:
    """On a CPU with bf16, its import downloads a kernel from the Hub and runs it, if `kernels` can be imported."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that it has no such kernel
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
