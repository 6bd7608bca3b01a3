"""Runs an export in its own runtime, with our copy of its program. The one in its folder is never run."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from asr_train.audio.levels import ReadSamples
from asr_train.core.errors import UserError, import_extra
from asr_train.export.copying import PROGRAM
from asr_train.export.examples.files import DECODING, transcribe
from asr_train.export.examples.languages import AUTO, language_for_a_graph
from asr_train.export.formats import FORMATS
from asr_train.storage.files import read_json
from asr_train.text.languages import language_code

_RECIPE = "recogniser.json"
_OTHER_RUNTIMES = ("*.onnx", "model.bin", "ggml*.bin", "*.gguf")


def format_of(folder: Path) -> str | None:
    """The format of one of our exports. None for any other folder, unless that is a model for another runtime."""
    if (folder / DECODING).is_file() and (folder / PROGRAM).is_file():
        decoding = read_json(folder / DECODING)
        if isinstance(decoding, dict) and decoding.get("format") in tuple(FORMATS):
            return str(decoding["format"])
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*_model*.bin"))
    if not has_weights and any(any(folder.glob(pattern)) for pattern in _OTHER_RUNTIMES):
        raise UserError(
            f"{folder} is for another runtime, and its {DECODING} is missing or of another release. Export the model "
            "again, or transcribe the clips there and name the file of transcripts."
        )
    return None


class RunningExport:
    def __init__(self, folder: Path, language: str | None) -> None:
        """`language` is the call's."""
        self.decoding = read_json(folder / DECODING)
        self.language = language
        name = self.decoding["format"]
        extra, open_in = _RUNTIMES[name]
        self._recogniser = open_in(
            import_extra(f"asr_train.export.examples.for_{name.replace('-', '_')}", extra), folder, self.decoding
        )

    def transcribe(self, read: ReadSamples, samples: int, row_language: str | None) -> str:
        language = self.language
        if self.decoding["language"]:  # it can be told one
            language = language or row_language
        if language and language != AUTO:
            language = language_code(language) or language
        self._recogniser.language = language
        try:
            return transcribe(read, samples, self._recogniser.decode, self.decoding)
        except SystemExit as refusal:
            raise UserError(str(refusal)) from None


def _in_transformers(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    import torch

    from asr_train.models import hf, hub, locating

    recipe = read_json(folder / _RECIPE)
    _require(folder, recipe["method"] in ("__call__", "apply_transcription_request"))
    _require(folder, recipe["auto_class"].startswith("AutoModelFor"))
    config = hub.read_config(locating.locate(str(folder)))  # without the settings that would fetch kernels
    kind = program.KINDS[decoding["head"]["name"]]
    with hf.quietly():
        recogniser = kind(folder, decoding, None, None, config=config, use_kernels=False)
    recogniser.decode = hf.quietly()(torch.no_grad()(recogniser.decode))
    return recogniser


def _in_sherpa(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    recipe = read_json(folder / _RECIPE)
    _require(folder, recipe["recogniser"].endswith("Recognizer") and recipe["factory"].startswith("from_"))
    if recipe["factory"] == "from_whisper":
        return _ByLanguage(lambda language: program.Recogniser(folder, language=language), decoding)
    return program.Recogniser(folder)


class _ByLanguage:
    """For a runtime that is told the language when it loads the model."""

    language: str | None = None

    def __init__(self, open_for: Callable[[str | None], Any], decoding: dict[str, Any]) -> None:
        self._open_for = lru_cache(maxsize=1)(open_for)
        self._decoding = decoding

    def decode(self, samples: np.ndarray) -> str:
        return str(self._open_for(language_for_a_graph(self._decoding, self.language)).decode(samples))


def _in_onnx_asr(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    recipe = read_json(folder / _RECIPE)
    _require(folder, recipe["model"] in ("whisper", *(f"nemo-conformer-{kind}" for kind in ("ctc", "rnnt", "tdt"))))
    return program.Recogniser(folder, decoding)


def _in_nemo(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    raise UserError(f"NeMo would run the classes that a file names. To score it here, name {folder / 'model.nemo'}.")


def _in_onnxruntime(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    return program.Recogniser(folder, decoding)


def _as_whisper(program: ModuleType, folder: Path, decoding: dict[str, Any]) -> Any:
    return program.Recogniser(folder, decoding, None)


def _require(folder: Path, is_as_written: bool) -> None:
    if not is_as_written:
        raise UserError(f"{folder / _RECIPE} names a function that no export calls. Export the model again.")


# By format: the extra that installs its runtime, and what opens it with its program.
_RUNTIMES: dict[str, tuple[str, Callable[[ModuleType, Path, dict[str, Any]], Any]]] = {
    "hf": ("pretrained", _in_transformers),
    "onnx": ("onnx", _in_onnxruntime),
    "ct2": ("ct2", _as_whisper),
    "ggml": ("ggml", _as_whisper),
    "sherpa": ("sherpa", _in_sherpa),
    "onnx-asr": ("onnx-asr", _in_onnx_asr),
    "nemo": ("pretrained", _in_nemo),
}
