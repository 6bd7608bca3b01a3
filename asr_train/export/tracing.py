"""Traces a model's parts into ONNX files, and compares each file with its part."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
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

_MOST_BYTES_COMPARED = 400 << 20
_MOST_BYTES_IN_A_FILE = 512 << 20  # ONNX allows 2 GB, but holds it in memory several times to write it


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
        self.changes = import_module("asr_train.export.onnx_graphs")  # which needs the extra
        self.folder = folder
        self.int8 = int8
        self._largest_difference = 0.0
        self._has_compared_all = True

    @property
    def difference(self) -> float | None:
        """The largest from the original, before any rounding to 8 bits. None if a graph was too large to compare."""
        if self._has_compared_all:
            return self._largest_difference
        return None

    def rounds_inputs(self, graph: str) -> bool:
        """Whether the products of a graph in 8 bits round their inputs too, which is faster."""
        return True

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
        trials = _trials(inputs)
        # This also fills the caches of constants, which tracing must not do.
        expected = [graph.eval()(*trial.values()) for trial in trials]
        model = _traced(graph, inputs(probe(1.0, 0.7)), free, outputs)
        model.metadata_props.update({key: str(value) for key, value in (metadata or {}).items()})
        self._save(name, model, trials, expected)

    def write_branches(
        self,
        name: str,
        graphs: tuple[nn.Module, nn.Module],
        condition: str,
        inputs: Inputs,
        free: Sequence[Sequence[int]],
        outputs: Sequence[str],
    ) -> None:
        """The same for one file that is the second graph if its input `condition` is true, and else the first."""
        trials = []
        expected = []
        for is_second, graph in enumerate(graphs):
            for trial in _trials(inputs):
                expected.append(graph.eval()(*trial.values()))
                trials.append(trial | {condition: torch.tensor([bool(is_second)])})
        first, second = (_traced(graph, inputs(probe(1.0, 0.7)), free, outputs) for graph in graphs)
        self._save(name, self.changes.as_branches(first, second, condition, outputs), trials, expected)

    def _save(self, name: str, model: Any, trials: list[dict[str, Tensor]], expected: list[Any]) -> None:
        """A large graph is not opened beside its original. Its transcripts are compared once that is released."""
        path = self.folder / f"{name}.onnx"
        if _bytes_in(model) <= _MOST_BYTES_COMPARED:
            self._store(model.clone(), path, int8=False)
            self._compare_file(path, trials, expected)
        else:
            self._has_compared_all = False
        if self.int8 or not path.exists():
            self._store(model, path, self.int8)

    def _store(self, model: Any, path: Path, int8: bool) -> None:
        self.changes.store_matrices(model, int8, self.rounds_inputs(path.stem))
        import_module("onnxscript.optimizer").optimize(model)
        self.changes.drop_unused(model)  # of which onnxruntime would warn at each start
        for node in model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        model.graph.metadata_props.clear()
        beside = f"{path.name}.data" if _bytes_in(model) > _MOST_BYTES_IN_A_FILE else None
        import_module("onnx_ir").save(model, path, external_data=beside)

    def _compare_file(self, path: Path, trials: list[dict[str, Tensor]], expected: list[Any]) -> None:
        session = self.runtime.InferenceSession(path)
        for trial, ours in zip(trials, expected, strict=True):
            if isinstance(ours, Tensor):
                ours = [ours]
            theirs = session.run(None, {key: value.numpy() for key, value in trial.items()})
            for our_output, their_output in zip(ours, theirs, strict=True):
                if our_output.numel():
                    self.compare(our_output, torch.from_numpy(their_output))

    def compare(self, ours: Tensor, theirs: Tensor) -> None:
        self._largest_difference = max(self._largest_difference, require_close(ours, theirs))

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
    """Returns the module as an ONNX model, whose weights are still the module's own."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    arguments = tuple(inputs.values())
    shapes = torch.export.ShapesCollection()
    for argument, axes in zip(arguments, free, strict=True):
        shapes[argument] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=shapes.dynamic_shapes(module, arguments),
                verbose=False,
                optimize=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"This model cannot be traced for ONNX. Cause: {cause}") from error
    return program.model


def _trials(inputs: Inputs) -> list[dict[str, Tensor]]:
    return [inputs(probe(0.4)), inputs(probe(0.9, 3.1, 1.7))]


def _bytes_in(model: Any) -> int:
    return sum(weight.const_value.nbytes for weight in model.graph.initializers.values())
