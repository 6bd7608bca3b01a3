"""Writes a folder for onnx-asr. That of a Whisper is one for transformers.js too."""

from pathlib import Path

import torch

from asr_train.export.base import Exporter, ExportRequest, Written
from asr_train.export.parakeet import ParakeetGraphs, as_parakeet, is_parakeet, runtime_obstacle, write_symbols
from asr_train.export.whisper import whisper_obstacle
from asr_train.export.whisper_graphs import WhisperGraphs
from asr_train.models import hf
from asr_train.models.contract import EXPORT_RECIPE, Recogniser
from asr_train.models.families.whisper.model import Whisper
from asr_train.models.store.stock_configs import save_configs
from asr_train.storage.writing import write_json

_MEL_BINS = (80, 128)


class OnnxAsrExporter(Exporter):
    library = "onnx-asr"
    runtime_module = "onnx_asr"
    compared = "outputs"
    holds_to_a_script = False

    def concerns(self, model: Recogniser) -> bool:
        return is_parakeet(model) or isinstance(model, Whisper)

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        if isinstance(model, Whisper):
            if model.prefixes.default_task != "transcribe":
                return "it only transcribes, and this model translates"
            return whisper_obstacle(model)
        if not is_parakeet(model):
            return f"it takes Parakeet and Whisper, and this is a {type(model).__name__}"
        if as_parakeet(model).extractor.feature_size not in _MEL_BINS:
            return "it computes features only with 80 or 128 bins"
        return runtime_obstacle(as_parakeet(model))

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        if isinstance(request.model, Whisper):
            return _write_whisper(request, folder)
        return _write_parakeet(request, folder)


def _write_whisper(request: ExportRequest, folder: Path) -> Written:
    graphs = WhisperGraphs(request, folder, "onnx-asr")
    suffix = "_quantized" if request.options.int8 else ""
    (folder / "onnx").mkdir()
    graphs.write_merged(f"onnx/encoder_model{suffix}", f"onnx/decoder_model_merged{suffix}")
    stock = request.model.transformers_export()
    assert stock
    with hf.quietly():
        save_configs(stock, folder, request.transcriber.config.detects_speech)
    write_json(folder / EXPORT_RECIPE, {"model": "whisper", "quantization": suffix[1:] or None})
    return Written(graphs.difference)


def _write_parakeet(request: ExportRequest, folder: Path) -> Written:
    graphs = ParakeetGraphs(request, folder, "onnx-asr")
    suffix = ".int8" if request.options.int8 else ""
    encoder = graphs.config.encoder_config
    config = {"features_size": encoder.num_mel_bins, "subsampling_factor": encoder.subsampling_factor}
    if graphs.is_transducer:
        kind = "tdt" if graphs.has_durations else "rnnt"
        config["max_tokens_per_step"] = graphs.config.max_symbols_per_step
        graphs.write_encoder(f"encoder-model{suffix}")
        graphs.write_predictor_with_joiner(f"decoder_joint-model{suffix}")
    else:
        kind = "ctc"
        graphs.write_encoder(f"model{suffix}")
    write_symbols(graphs.model.tokenizer, graphs.classes, graphs.model.blank, folder / "vocab.txt")
    write_json(folder / "config.json", {"model_type": f"nemo-conformer-{kind}", **config})
    write_json(folder / EXPORT_RECIPE, {"model": f"nemo-conformer-{kind}", "quantization": suffix[1:] or None})
    return Written(graphs.difference)
