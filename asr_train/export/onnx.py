"""The format `onnx`: a graph from waveforms to CTC's scores, or a transducer's three graphs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.export.base import Exporter, ExportRequest, Written, require_same_text
from asr_train.export.tracing import GraphWriter, TracedBatch
from asr_train.models.contract import Recogniser
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.storage.writing import write_json
from asr_train.text.tokenizers import Tokenizer


class _FromWaveforms(nn.Module):
    """Gives what the head's search reads: CTC's log-probabilities, or the encoder's side of the joiner."""

    def __init__(self, model: Any, head_name: str) -> None:
        super().__init__()
        self.model = model
        self.head_name = head_name

    def of_batch(self, batch: Any) -> tuple[Tensor, Tensor]:
        encoded = self.model.encode_batch(batch, for_search=True)
        head = self.model.named_heads()[self.head_name]
        if isinstance(head, TransducerHead):
            return head.project(encoded.states), encoded.lengths
        return head.log_probabilities(encoded), encoded.lengths

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.of_batch(TracedBatch(waveforms, lengths))


class OnnxExporter(Exporter):
    library = "onnx"
    runtime_module = "onnxruntime"
    compared = "outputs"

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        if isinstance(model.named_heads().get(head), Ctc | Transducer):
            return model.tracing_obstacle
        return f"it takes CTC models and transducers, and a {type(model).__name__} is neither"

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = request.model
        head: Any = model.named_heads()[request.head]
        writer = GraphWriter(folder, "onnx", request.options.int8)
        graph = _FromWaveforms(model, request.head)
        if isinstance(head, TransducerHead):
            writer.write("encoder", graph, _inputs, [(0, 1), (0,)], ["encoder_out", "frames"])
            writer.write_predictor_and_joiner(head, torch.arange(head.classes))
        else:
            writer.write("model", graph, _inputs, [(0, 1), (0,)], ["log_probabilities", "frames"])
        batch = probe(0.9, 1.7)  # an encoder may take other paths for a real batch
        writer.compare(graph.of_batch(batch)[0][-1], graph(batch.waveforms, batch.lengths)[0][-1])
        _write_spelling(model.tokenizer, head.blank, folder)
        return Written(writer.difference)


def _inputs(batch: Batch) -> dict[str, Tensor]:
    return {"waveforms": batch.waveforms, "lengths": batch.lengths}


def _write_spelling(tokenizer: Tokenizer, blank: int, folder: Path) -> None:
    from asr_train.export.examples import for_onnx  # it needs the extra

    pieces = [piece if tokenizer.is_text(token) else "" for token, piece in enumerate(tokenizer.pieces())]
    write_json(folder / "tokens.json", {"pieces": pieces, "blank": blank})
    if not tokenizer.joins_pieces:
        tokenizer.save(folder)
    require_same_text(tokenizer, blank, for_onnx.speller(folder))
