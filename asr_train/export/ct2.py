"""Writes a Whisper as a folder for faster-whisper, and checks it there."""

import shutil
from pathlib import Path

import numpy as np
import torch

from asr_train.core.errors import import_extra
from asr_train.export.comparison import require_close
from asr_train.export.examples import copy_example
from asr_train.export.obstacles import CT2, require_possible
from asr_train.export.stock_whisper import StockWhisper, stock_whisper
from asr_train.models.contract import Recogniser
from asr_train.storage.writing import write_json


def export_ct2(model: Recogniser, folder: Path) -> float:
    """Returns the largest difference from the original."""
    require_possible(model, CT2)
    import_extra("faster_whisper", "ct2")
    from ctranslate2.converters import TransformersConverter

    with stock_whisper(model, folder) as stock:
        converter = TransformersConverter(str(stock.folder), copy_files=["tokenizer.json", "preprocessor_config.json"])
        for file in Path(converter.convert(str(stock.folder / "converted"))).iterdir():
            shutil.move(file, folder)
        suppressed = stock.network.generation_config.suppress_tokens or []
        options = {"language": stock.language, "task": stock.task, "suppress_tokens": suppressed}
        write_json(folder / "transcribe_options.json", options)
        copy_example("ct2", folder)
        return _compare(stock, folder)


def _compare(stock: StockWhisper, folder: Path) -> float:
    from faster_whisper import WhisperModel

    runtime = WhisperModel(str(folder), "cpu", compute_type="float32")
    padded = np.pad(stock.signal, (0, stock.extractor.n_samples - len(stock.signal)))
    encoded = runtime.encode(runtime.feature_extractor(padded)[:, : stock.extractor.nb_max_frames])
    plain = {"beam_size": 1, "suppress_blank": False, "suppress_tokens": [], "return_logits_vocab": True}
    (found,) = runtime.model.generate(encoded, [stock.prefix], max_length=16, **plain)
    theirs = torch.stack([torch.tensor(np.array(step)).flatten() for step in found.logits[0]])
    ours = stock.logits([*found.sequences_ids[0], 0][: len(theirs)])
    return require_close(ours.log_softmax(1), theirs[:, : ours.shape[1]].log_softmax(1))
