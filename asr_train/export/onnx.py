"""Writes a CTC model, features included, as ONNX with a free batch size and length, and checks it with onnxruntime."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.audio.probe import probe
from asr_train.core.errors import import_extra
from asr_train.export.comparison import require_close, require_same_text
from asr_train.export.examples import copy_example
from asr_train.export.obstacles import ONNX, require_possible
from asr_train.export.tracing import TracedBatch, traced
from asr_train.models.contract import Recogniser
from asr_train.models.heads.ctc import Ctc
from asr_train.storage.writing import write_json
from asr_train.text.tokenizers import Tokenizer


class _Graph(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.model.encode_for_search(TracedBatch(waveforms, lengths))
        return self.model.named_heads()["ctc"].log_probabilities(encoded), encoded.lengths


@torch.no_grad()
def export_onnx(model: Recogniser, folder: Path) -> float:
    """Returns the largest difference from the original."""
    require_possible(model, ONNX)
    head = model.named_heads()["ctc"]
    assert isinstance(head, Ctc)
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    example = probe(1.0, 0.7)
    others = [probe(0.4), probe(0.9, 3.1, 1.7)]
    # This also fills the caches of constants, which tracing must not do.
    expected = [head.scores_by_clip(model.encode_for_search(batch)) for batch in others]
    inputs = {"waveforms": example.waveforms, "lengths": example.lengths}
    program = traced(_Graph(model), inputs, [(0, 1), (0,)], ["log_probabilities", "frames"])
    program.save(folder / "model.onnx")
    _write_decoding(model.tokenizer, head.blank, folder)
    session = runtime.InferenceSession(folder / "model.onnx")
    gaps = []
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
