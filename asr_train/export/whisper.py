"""What the exports for Whisper's own runtimes share: they start from a checked transformers folder."""

import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.probe import probe
from asr_train.core.errors import import_extra
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.export.base import Exporter, ExportRequest, Written
from asr_train.export.hugging_face import TransformersExporter
from asr_train.models import hf
from asr_train.models.contract import Recogniser
from asr_train.models.families.whisper.model import Whisper

_OPENAI_VOCABULARY_SIZES = range(51_864, 51_867)
_OPENAI_WINDOW_FRAMES = 1500


class StockWhisper(NamedTuple):
    """A Whisper as transformers has it."""

    folder: Path
    network: Any
    extractor: Any
    signal: np.ndarray  # to test with

    @property
    def is_multilingual(self) -> bool:
        return getattr(self.network.generation_config, "is_multilingual", False)

    @property
    def language(self) -> str | None:
        """The code of the language that the model is always told, if there is one."""
        if not self.is_multilingual:
            return "en"
        token: str | None = getattr(self.network.generation_config, "language", None)
        if token:
            return token.strip("<|>")
        return None

    @property
    def task(self) -> str:
        return getattr(self.network.generation_config, "task", None) or "transcribe"

    @property
    def prefix(self) -> list[int]:
        """The decoder's first tokens in the test: English, transcribed without timestamps."""
        generation = self.network.generation_config
        tokens = [generation.decoder_start_token_id]
        if self.is_multilingual:
            tokens += [generation.lang_to_id["<|en|>"], generation.task_to_id["transcribe"]]
        tokens.append(generation.no_timestamps_token_id)
        return tokens

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> Tensor:
        """Scores the place of each token after those before it: [tokens, text tokens and the end token]."""
        features = self.extractor(self.signal, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        logits = self.network(features, decoder_input_ids=torch.tensor([self.prefix + tokens[:-1]])).logits
        return logits[0, len(self.prefix) - 1 :, : self.network.config.eos_token_id + 1]


class WhisperExporter(Exporter):
    extra: ClassVar[str]  # of this package, which installs its runtime

    def concerns(self, model: Recogniser) -> bool:
        return _whisper_config(model) is not None

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        return whisper_obstacle(model)

    def write(self, request: ExportRequest, folder: Path) -> Written:
        import_extra(self.runtime_module, self.extra)
        # A large model may not fit among the temporary files, so the disk of the export holds it.
        with tempfile.TemporaryDirectory(dir=folder) as scratch, hf.quietly():
            TransformersExporter(self.name, self.flags).write(request, Path(scratch))
            stock = request.model.transformers_export()
            assert stock is not None
            extractor = hf.transformers().AutoFeatureExtractor.from_pretrained(scratch)
            signal = probe(2.0).waveforms[0].numpy()
            difference = self.convert(StockWhisper(Path(scratch), stock.network, extractor, signal), request, folder)
        return Written(difference, keeps_scores=request.transcriber.config.method == "greedy")

    @abstractmethod
    def convert(self, stock: StockWhisper, request: ExportRequest, folder: Path) -> float:
        """Writes the runtime's files, and returns their largest difference from the original."""


def whisper_obstacle(model: Recogniser) -> str | None:
    """Says why a runtime that is made for OpenAI's Whisper cannot take this model."""
    config = _whisper_config(model)
    if config is None:
        return f"it takes Whisper, and this is a {type(model).__name__}"
    if config.vocab_size not in _OPENAI_VOCABULARY_SIZES or config.max_source_positions != _OPENAI_WINDOW_FRAMES:
        return "it takes only OpenAI's vocabularies and window"
    if isinstance(model, Whisper) and model.prefixes.no_timestamps + _OPENAI_WINDOW_FRAMES + 2 != config.vocab_size:
        return "it would take the model's added tokens for timestamps"
    return None


def prompt_of(request: ExportRequest) -> str:
    """The model's hotwords, as the text that Whisper is given before the audio."""
    return ", ".join(request.transcriber.config.hotwords)


def _whisper_config(model: Recogniser) -> Any:
    """Returns transformers' config of a Whisper, and None for any other model."""
    stock = model.transformers_export()
    if stock and stock.network.config.model_type == "whisper":
        return stock.network.config
    return None
