"""Traces a model's parts into ONNX files, and compares each file with its part."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, import_extra
from asr_train.export.base import require_close
from asr_train.models.heads.transducer.head import TransducerHead

Inputs = Callable[[Batch], dict[str, Tensor]]  # makes a graph's inputs, by name, from test signals


class TracedBatch(NamedTuple):
    """A batch whose lengths are an input of the graph, not numbers in its rows."""

    waveforms: Tensor
    lengths: Tensor
    views: int = 1

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor


class GraphWriter:
    """Writes the ONNX files of one export."""

    def __init__(self, folder: Path, extra: str, int8: bool = False) -> None:
        """`extra` is that of this package which installs the libraries."""
        import_extra("onnxscript", extra)
        self.runtime = import_extra("onnxruntime", extra)
        self.folder = folder
        self.int8 = int8
        self.difference = 0.0  # the largest so far, before any rounding to 8 bits

    def write(
        self,
        name: str,
        graph: nn.Module,
        inputs: Inputs,
        free: Sequence[Sequence[int]],
        outputs: Sequence[str],
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Traces a graph at one size, writes it, and compares it with the original at other sizes.

        `free` has, for each input, the axes that may have any size.
        """
        path = self.folder / f"{name}.onnx"
        trials = [inputs(probe(0.4)), inputs(probe(0.9, 3.1, 1.7))]
        # This also fills the caches of constants, which tracing must not do.
        expected = [graph.eval()(*trial.values()) for trial in trials]
        program = _traced(graph, inputs(probe(1.0, 0.7)), free, outputs)
        program.model.metadata_props.update({key: str(value) for key, value in (metadata or {}).items()})
        program.save(path)
        session = self.runtime.InferenceSession(path)
        for trial, ours in zip(trials, expected, strict=True):
            if isinstance(ours, Tensor):
                ours = [ours]
            theirs = session.run(None, {key: value.numpy() for key, value in trial.items()})
            for our_output, their_output in zip(ours, theirs, strict=True):
                self.compare(our_output, torch.from_numpy(their_output))
        if self.int8:
            _quantise(path)

    def compare(self, ours: Tensor, theirs: Tensor) -> None:
        self.difference = max(self.difference, require_close(ours, theirs))

    def write_predictor_and_joiner(self, head: TransducerHead, classes: Tensor) -> None:
        """`classes` has our number of each of the export's classes."""
        config = head.config
        generator = torch.Generator().manual_seed(0)

        def contexts(batch: Batch) -> dict[str, Tensor]:
            shape = (len(batch.rows), config.context)
            return {"contexts": torch.randint(-1, len(classes), shape, generator=generator)}

        def states(batch: Batch) -> dict[str, Tensor]:
            return {
                "encoder_out": torch.randn(len(batch.rows), config.width, generator=generator),
                "predictor_out": torch.randn(len(batch.rows), config.width, generator=generator),
            }

        metadata = {"vocab_size": len(classes), "context_size": config.context}
        self.write("decoder", _Predictor(head, classes), contexts, [(0,)], ["output"], metadata)
        self.write("joiner", _Joiner(head, classes), states, [(0,), (0,)], ["logits"])


class _OfTransducer(nn.Module):
    def __init__(self, head: TransducerHead, classes: Tensor) -> None:
        super().__init__()
        self.head = head
        self.classes = classes


class _Predictor(_OfTransducer):
    def forward(self, contexts: Tensor) -> Tensor:
        tokens = self.classes[contexts.clamp_min(0)]  # in sherpa-onnx, the first context is -1 and then the blank
        return self.head.from_predictor(self.head.predict(tokens))


class _Joiner(_OfTransducer):
    def forward(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        return self.head.join(encoder_out, predictor_out).index_select(1, self.classes)


def _traced(module: nn.Module, inputs: dict[str, Tensor], free: Sequence[Sequence[int]], outputs: Sequence[str]) -> Any:
    """Returns the module as an ONNX program."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"This model cannot be traced for ONNX. Cause: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program


def _quantise(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and would then find these shapes wrong
    path.with_suffix(".onnx.data").unlink(missing_ok=True)
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        # Without the reduced range, sums overflow on x86 processors that lack VNNI.
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(disabled)
