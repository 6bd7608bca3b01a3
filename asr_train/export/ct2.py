"""Writes a Whisper as a folder for faster-whisper, and checks it there."""

import shutil
from pathlib import Path

import numpy as np
import torch

from asr_train.export.base import ExportRequest, require_close
from asr_train.export.whisper import StockWhisper, WhisperExporter, prompt_of
from asr_train.storage.writing import write_json


class Ct2Exporter(WhisperExporter):
    library = "ctranslate2"
    runtime_module = "faster_whisper"
    extra = "ct2"

    def convert(self, stock: StockWhisper, request: ExportRequest, folder: Path) -> float:
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(str(stock.folder), copy_files=["tokenizer.json", "preprocessor_config.json"])
        converted = converter.convert(str(stock.folder / "converted"))
        difference = _compare(stock, Path(converted))
        if request.options.int8:
            converted = converter.convert(converted, quantization="int8", force=True)
        for file in Path(converted).iterdir():
            shutil.move(file, folder)
        suppressed = stock.network.generation_config.suppress_tokens or []
        options = {
            "language": stock.language,
            "task": stock.task,
            "suppress_tokens": suppressed,
            "beam_size": request.transcriber.options.beam or 1,
            "length_penalty": request.transcriber.config.length_penalty,
            "hotwords": prompt_of(request) or None,
            "vad_filter": request.transcriber.config.detects_speech,
        }
        write_json(folder / "transcribe_options.json", options)
        return difference


def _compare(stock: StockWhisper, folder: Path) -> float:
    from faster_whisper import WhisperModel

    runtime = WhisperModel(str(folder), "cpu", compute_type="float32")
    padded = np.pad(stock.signal, (0, stock.extractor.n_samples - len(stock.signal)))
    features = runtime.feature_extractor(padded)[:, : stock.extractor.nb_max_frames]
    (result,) = runtime.model.generate(
        runtime.encode(features),
        [stock.prefix],
        max_length=16,
        beam_size=1,
        suppress_blank=False,
        suppress_tokens=[],
        return_logits_vocab=True,
    )
    theirs = torch.stack([torch.tensor(np.array(step)).flatten() for step in result.logits[0]])
    tokens = [*result.sequences_ids[0], 0]  # it gives logits for the end too, but no token
    ours = stock.logits(tokens[: len(theirs)])
    return require_close(ours.log_softmax(1), theirs[:, : ours.shape[1]].log_softmax(1))
