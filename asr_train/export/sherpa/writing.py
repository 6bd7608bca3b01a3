"""Writes a folder for unmodified sherpa-onnx."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.audio.features import HOP, SHERPA_OFFSET
from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, import_extra
from asr_train.export.comparison import TOLERANCE, require_close
from asr_train.export.examples import copy_example
from asr_train.export.obstacles import SHERPA, require_possible
from asr_train.export.sherpa import graphs
from asr_train.export.sherpa.checking import require_same_transcripts
from asr_train.export.sherpa.loaders import Loader, front_end_of, offline_loader
from asr_train.export.tracing import traced
from asr_train.models.contract import Recogniser
from asr_train.models.encoders.front_end import TAIL
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.storage.writing import write_json
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import SentencePieceTokenizer, Tokenizer

Inputs = Callable[[Batch], dict[str, Tensor]]  # makes a graph's inputs, by name, from test signals


@dataclass(frozen=True)
class SherpaSettings:
    chunk_ms: int | None = None  # None: an offline model
    int8: bool = False
    speech: Sequence[np.ndarray] = ()  # to check it on
    beam: int = 1  # the default of its transcribe.py


def can_stream(model: Recogniser) -> bool:
    return model.streaming_encoder is not None and "transducer" in model.named_heads()


@torch.no_grad()
def export_sherpa(model: Recogniser, folder: Path, settings: SherpaSettings) -> float:
    """Returns the largest difference from the original, before any rounding to 8 bits."""
    require_possible(model, SHERPA)
    if settings.chunk_ms and not can_stream(model):
        raise UserError("--chunk-ms needs a transducer that was trained with model.streaming=true. Leave it out.")
    for library in ("onnxscript", "onnxruntime", "sherpa_onnx"):
        import_extra(library, "sherpa")
    export = _Export(model, folder, settings)
    recipe = export.streaming_encoder() if settings.chunk_ms else export.offline_encoder()
    if isinstance(export.head, TransducerHead):
        export.predictor_and_joiner()
        recipe["options"] |= {"modeling_unit": _write_hotword_units(model.tokenizer, folder)}
    symbols = ["<blk>", *(_symbol(model.tokenizer.pieces()[token]) for token in export.classes[1:].tolist())]
    (folder / "tokens.txt").write_text("".join(f"{each} {n}\n" for n, each in enumerate(symbols)), encoding="utf-8")
    write_json(folder / "recogniser.json", recipe | {"beam": settings.beam})
    copy_example("sherpa", folder)
    require_same_transcripts(model, folder, settings.chunk_ms, settings.speech, settings.int8)
    return max(export.gaps)


class _Export:
    def __init__(self, model: Recogniser, folder: Path, settings: SherpaSettings) -> None:
        self.model = model
        self.folder = folder
        self.settings = settings
        head: Any = next(iter(model.named_heads().values()))
        tokens = [each for each in range(len(model.tokenizer)) if model.tokenizer.is_text(each)]
        self.head = head
        self.classes = torch.tensor([head.blank, *(each for each in tokens if each != head.blank)])
        self.gaps: list[float] = []

    def offline_encoder(self) -> dict[str, Any]:
        """Returns how transcribe.py must load it."""
        loader = offline_loader(self.model)
        name = "encoder" if isinstance(self.head, TransducerHead) else "model"
        assert isinstance(loader, Loader)
        front_end = front_end_of(self.model)
        if front_end:

            def inputs(batch: Batch) -> dict[str, Tensor]:
                return {"features": self._features(batch), "frames": front_end.filterbanks.frames(batch.lengths)}

            frames = int(self.model.encode_for_search(probe(8)).lengths[0])
            metadata = loader.metadata | {"subsampling_factor": round(800 / frames)}
            self._write(name, graphs.WholeClips, inputs, [(0, 1), (0,)], ["output", "output_frames"], metadata)
        else:
            self._write(name, graphs.OneWaveform, _first_waveform, [(1,)], ["output"], loader.metadata)
        return {"recogniser": "OfflineRecognizer", "factory": loader.factory, "options": loader.options}

    def streaming_encoder(self) -> dict[str, Any]:
        encoder = self.model.streaming_encoder
        assert encoder and self.settings.chunk_ms
        samples = encoder.chunk_of(self.settings.chunk_ms) * encoder.frame_samples
        frames = samples // HOP
        size = sum(each.numel() for each in encoder.first_state(torch.zeros(1)))

        def inputs(batch: Batch) -> dict[str, Tensor]:
            rows = len(batch.rows)
            features = self._features(batch)
            chunk = features[:, torch.arange(frames) % features.shape[1]]
            return {"features": chunk, "h": torch.zeros(1, rows, size), "c": torch.zeros(1, rows, 1)}

        metadata = {"model_type": "lstm", "num_encoder_layers": 1, "d_model": size, "rnn_hidden_size": 1}
        metadata |= {"T": frames, "decode_chunk_len": frames}
        self._write("encoder", graphs.OneChunk, inputs, [(0,), (1,), (1,)], ["output", "next_h", "next_c"], metadata)
        options = {"feature_dim": encoder.front_end.bins, "model_type": "lstm"}
        ending = {"chunk_samples": samples, "least_silence": TAIL * HOP}
        return {"recogniser": "OnlineRecognizer", "factory": "from_transducer", "options": options, **ending}

    def predictor_and_joiner(self) -> None:
        classes = len(self.classes)
        config = self.head.config
        generator = torch.Generator().manual_seed(0)

        def contexts(batch: Batch) -> dict[str, Tensor]:
            return {"contexts": torch.randint(-1, classes, (len(batch.rows), config.context), generator=generator)}

        def states(batch: Batch) -> dict[str, Tensor]:
            return {
                key: torch.randn(len(batch.rows), config.width, generator=generator) for key in ("heard", "expected")
            }

        metadata = {"vocab_size": classes, "context_size": config.context}
        self._write("decoder", graphs.Predictor, contexts, [(0,)], ["output"], metadata)
        self._write("joiner", graphs.Joiner, states, [(0,), (0,)], ["logits"], {})

    def _features(self, batch: Batch) -> Tensor:
        """As sherpa-onnx computes them."""
        front_end = front_end_of(self.model)
        assert front_end
        own = front_end.filterbanks
        return own(batch.waveforms, batch.lengths) - SHERPA_OFFSET * own.as_sherpa

    def _write(
        self,
        name: str,
        part: Callable[[Recogniser, Tensor], nn.Module],
        inputs: Inputs,
        free: list[tuple[int, ...]],
        outputs: list[str],
        metadata: dict[str, Any],
    ) -> None:
        """It is traced at one size and compared at others."""
        import onnxruntime

        graph = part(self.model, self.classes).eval()
        path = self.folder / f"{name}.onnx"
        trials = [inputs(batch) for batch in (probe(0.4), probe(0.9, 3.1, 1.7))]
        expected = [graph(*each.values()) for each in trials]  # which also fills the caches of constants
        program = traced(graph, inputs(probe(1.0, 0.7)), free, outputs)
        program.model.metadata_props.update({key: str(value) for key, value in metadata.items()})
        program.save(path)
        session = onnxruntime.InferenceSession(path)
        for given, ours in zip(trials, expected, strict=True):
            theirs = session.run(None, {key: value.numpy() for key, value in given.items()})
            pairs = zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True)
            self.gaps += [require_close(one, torch.from_numpy(other), TOLERANCE) for one, other in pairs]
        if self.settings.int8:
            _quantise(path)


def _first_waveform(batch: Batch) -> dict[str, Tensor]:
    return {"waveforms": batch.waveforms[:1]}


def _quantise(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and would then find these shapes wrong
    path.with_suffix(".onnx.data").unlink(missing_ok=True)
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        # Without the reduced range, sums overflow on x86 processors that lack VNNI.
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(logging.NOTSET)


def _symbol(piece: str) -> str:
    return piece.replace(" ", "▁")


def _write_hotword_units(tokenizer: Tokenizer, folder: Path) -> str:
    """sherpa-onnx cuts hotwords into tokens by the scores in bpe.vocab, or into characters. Returns which."""
    pieces = {token: piece for token, piece in enumerate(tokenizer.pieces()) if tokenizer.is_text(token)}
    score = tokenizer.model.get_score if isinstance(tokenizer, SentencePieceTokenizer) else lambda _: -1.0
    lines = (f"{_symbol(piece)}\t{score(token)}\n" for token, piece in pieces.items())
    (folder / "bpe.vocab").write_text("".join(lines), encoding="utf-8")
    if 2 * sum(map(is_a_word, pieces.values())) > len(pieces):
        return "cjkchar"
    return "bpe"
