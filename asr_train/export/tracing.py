"""Turns a module into an ONNX graph."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr_train.core.errors import UserError

FREE = torch.export.Dim.DYNAMIC


class TracedBatch(NamedTuple):
    """A batch whose lengths are an input of the graph, not numbers in its rows."""

    waveforms: Tensor
    lengths: Tensor
    views: int = 1

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor


def traced(module: nn.Module, inputs: dict[str, Tensor], free: Sequence[Sequence[int]], outputs: Sequence[str]) -> Any:
    """`free` has, for each input, the axes that may have any size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=tuple(dict.fromkeys(axes, FREE) for axes in free),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"This model cannot be traced for ONNX. Cause: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program
