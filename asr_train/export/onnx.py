"""Writes a CTC model, features included, as ONNX with a free batch size and length, and checks it with onnxruntime."""

import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr_train.core.errors import UserError, import_extra
from asr_train.core.writing import write_json
from asr_train.export.comparison import probe, require_close, require_same_text
from asr_train.export.examples import copy_example
from asr_train.export.obstacles import ONNX, require_possible
from asr_train.models.contract import Recogniser
from asr_train.models.heads.ctc import Ctc
from asr_train.text.tokenizers import Tokenizer


class _TracedBatch(NamedTuple):
    """A batch whose lengths are an input of the graph, not numbers in its rows."""

    waveforms: Tensor
    lengths: Tensor
    views: int = 1

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor


class _Graph(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.model.encode_for_search(_TracedBatch(waveforms, lengths))
        return self.model.named_heads()["ctc"].log_probabilities(encoded), encoded.lengths


@torch.no_grad()
def export_onnx(model: Recogniser, folder: Path) -> float:
    """Returns the largest difference from the original."""
    require_possible(model, ONNX)
    head = model.named_heads()["ctc"]
    assert isinstance(head, Ctc)
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    example, others = probe(1.0, 0.7), [probe(0.4), probe(0.9, 3.1, 1.7)]
    # This also fills the caches of constants, which tracing must not do.
    expected = [head.scores_by_clip(model.encode_for_search(batch)) for batch in others]
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Graph(model).eval(),
                (example.waveforms, example.lengths),
                input_names=["waveforms", "lengths"],
                output_names=["log_probabilities", "frames"],
                dynamic_shapes=({0: free, 1: free}, {0: free}),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"This model cannot be traced for ONNX. Cause: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(folder / "model.onnx")
    _write_decoding(model.tokenizer, head.blank, folder)
    session, gaps = runtime.InferenceSession(folder / "model.onnx"), []
    for batch, clips in zip(others, expected, strict=True):
        theirs, their_frames = session.run(
            None, {"waveforms": batch.waveforms.numpy(), "lengths": batch.lengths.numpy()}
        )
        for row, scores in enumerate(clips):
            gaps.append(require_close(scores, torch.from_numpy(theirs[row, : their_frames[row]])))
    return max(gaps)


def _write_decoding(tokenizer: Tokenizer, blank: int, folder: Path) -> None:
    from asr_train.export.examples import for_onnx  # it needs the extra

    pieces = [piece if tokenizer.is_text(token) else "" for token, piece in enumerate(tokenizer.pieces())]
    write_json(folder / "tokens.json", {"pieces": pieces, "blank": blank})
    if not tokenizer.joins_pieces:
        tokenizer.save(folder)
    copy_example("onnx", folder)
    require_same_text(tokenizer, blank, for_onnx.decoder(folder))
