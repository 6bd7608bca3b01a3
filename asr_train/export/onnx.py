"""Traces modules into ONNX graphs. The format `onnx` is one graph of a CTC model, from waveforms to scores."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr_train.audio.probe import probe
from asr_train.core.errors import UserError, import_extra
from asr_train.export.base import Exporter, ExportRequest, Written, require_close, require_same_text
from asr_train.export.examples import copy_example
from asr_train.models.contract import Recogniser
from asr_train.models.heads.ctc import Ctc
from asr_train.storage.writing import write_json
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


class TracedBatch(NamedTuple):
    """A batch whose lengths are an input of the graph, not numbers in its rows."""

    waveforms: Tensor
    lengths: Tensor
    views: int = 1

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor


def traced(module: nn.Module, inputs: dict[str, Tensor], free: Sequence[Sequence[int]], outputs: Sequence[str]) -> Any:
    """Returns the module as an ONNX program. `free` has, for each input, the axes that may have any size."""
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


class _CtcGraph(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.model.encode_batch(TracedBatch(waveforms, lengths), for_search=True)
        return self.model.named_heads()["ctc"].log_probabilities(encoded), encoded.lengths


class OnnxExporter(Exporter):
    library = "onnx"

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        if isinstance(model.named_heads().get("ctc"), Ctc):
            return model.tracing_obstacle
        return f"it takes CTC models, and this {type(model).__name__} is not one"

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = request.model
        heads = model.named_heads()
        ctc = heads["ctc"]
        assert isinstance(ctc, Ctc)
        if request.head == "transducer":
            logger.warning("--format onnx writes only the CTC head. For the transducer, use --format sherpa.")
        import_extra("onnxscript", "onnx")
        runtime = import_extra("onnxruntime", "onnx")
        trials = [probe(0.4), probe(0.9, 3.1, 1.7)]
        # This also fills the caches of constants, which tracing must not do.
        expected = [ctc.scores_by_clip(model.encode_batch(batch, for_search=True)) for batch in trials]
        example = probe(1.0, 0.7)
        inputs = {"waveforms": example.waveforms, "lengths": example.lengths}
        program = traced(_CtcGraph(model), inputs, [(0, 1), (0,)], ["log_probabilities", "frames"])
        program.save(folder / "model.onnx")
        _write_decoding(model.tokenizer, ctc.blank, folder)
        session = runtime.InferenceSession(folder / "model.onnx")
        differences = []
        for batch, clips in zip(trials, expected, strict=True):
            scores, frames = session.run(None, {"waveforms": batch.waveforms.numpy(), "lengths": batch.lengths.numpy()})
            for row, ours in enumerate(clips):
                differences.append(require_close(ours, torch.from_numpy(scores[row, : frames[row]])))
        return Written(max(differences), keeps_scores="transducer" not in heads)


def _write_decoding(tokenizer: Tokenizer, blank: int, folder: Path) -> None:
    from asr_train.export.examples import for_onnx  # it needs the extra

    pieces = [piece if tokenizer.is_text(token) else "" for token, piece in enumerate(tokenizer.pieces())]
    write_json(folder / "tokens.json", {"pieces": pieces, "blank": blank})
    if not tokenizer.joins_pieces:
        tokenizer.save(folder)
    copy_example("onnx", folder)
    require_same_text(tokenizer, blank, for_onnx.decoder(folder))
