"""Runs a function in a process of its own on the CPU, on pretend CUDA or on real CUDA, and reports what it did there.

CUDA cannot be started before a fork, and pretending cannot be undone, so neither happens in pytest's process.
"""

import json
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import pytest
import torch

from asr_train.cli.main import main
from asr_train.models.heads.output_layer import separate_output_layer
from tests.support.harness import CHECKOUT, Job, Outcome
from tests.support.pretend_cuda import pretend

CPU, PRETEND, CUDA = "cpu", "pretend", "cuda"
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch was built without CUDA")
DEVICES = [pytest.param(PRETEND, marks=needs_cuda_build), pytest.param(CUDA, marks=pytest.mark.gpu)]


@dataclass
class Observed(Outcome):
    result: object = None  # what the function returned, through JSON
    layers: list | None = None  # each distinct "DEVICE DTYPE" in which a linear layer gave its output
    # Pretend CUDA alone gives these. `pretend_cuda.Record` says what they are.
    reads: dict | None = None
    shapes: dict | None = None
    pinned: int | None = None
    registered: int | None = None


def device_setting(device):
    """What the commands call it."""
    return CPU if device == CPU else CUDA


def call_on(device, function, *arguments, seconds=180):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        outcome = Job(_observe, device, report, function, arguments).wait(seconds)
        found = json.loads(report.read_text()) if report.exists() else {}  # a failed training leaves at once
    return Observed(outcome.statuses, outcome.out, outcome.err, **found)


def command_on(device, *arguments):
    """`asr-train ARGUMENTS`, which must name the device themselves if they need to."""
    return call_on(device, main, [str(each) for each in arguments])


def train_on(device, run, *settings):
    """One process, however many GPUs there are."""
    return command_on(device, "train", *run.settings, *settings, f"device={device_setting(device)}", "--processes", 1)


def planned_shapes(run, *settings):
    """Trains on pretend CUDA. For each operator that a GPU plans by shape: its tensors' shapes in each distinct call.

    The keys are convolution, convolution_backward, _fft_r2c, _fft_c2r, _fft_c2c, attention_with_cudnn and
    attention_without_cudnn, as far as they were called.
    """
    return train_on(PRETEND, run, *settings).succeeded().shapes


def _observe(device, report, function, arguments):
    _forbid_the_hub()
    sys.path.append(str(CHECKOUT / "egs/custom_model"))
    record = pretend() if device == PRETEND else None
    torch.backends.cudnn.allow_tf32 = False  # so that decoding is comparable with the CPU's; training sets its own
    layers, result = set(), None

    def note_layer(module, _inputs, output):
        if isinstance(module, torch.nn.Linear) and not torch.compiler.is_compiling() and not _is_a_probe(output):
            layers.add(f"{output.device.type} {str(output.dtype).removeprefix('torch.')}")

    torch.nn.modules.module.register_module_forward_hook(note_layer)
    try:
        result = function(*arguments)
    finally:
        report.write_text(
            json.dumps({"result": result, "layers": sorted(layers), **(record.as_json() if record else {})})
        )


def _is_a_probe(output):
    """As a model is built, and so before it is placed, a token or two show how its output layer is used."""
    is_small = output.is_cpu and output.shape[:-1].numel() <= 4
    return is_small and any(frame.f_code is separate_output_layer.__code__ for frame, _ in traceback.walk_stack(None))


def _forbid_the_hub():
    os.environ["HF_HUB_OFFLINE"] = "1"
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # the variable was read before the fork
    create_client = huggingface_hub.HfApi.__init__

    def create_client_unless_for_kernels(client, *arguments, **keywords):
        if keywords.get("library_name") == "kernels":
            # This is no Exception, which a library would catch in order to carry on without the kernel.
            pytest.fail("A kernel was to be fetched from the Hub.")
        create_client(client, *arguments, **keywords)

    huggingface_hub.HfApi.__init__ = create_client_unless_for_kernels
