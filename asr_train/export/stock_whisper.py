"""What the exports for Whisper's own runtimes share: they start from a checked transformers folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.probe import probe
from asr_train.export.hugging_face import export_hugging_face
from asr_train.models import hub
from asr_train.models.contract import Recogniser


class StockWhisper(NamedTuple):
    folder: Path
    network: Any
    extractor: Any
    signal: np.ndarray  # to test with

    @property
    def language(self) -> str | None:
        """The code of the model's own language, if it has one."""
        generation = self.network.generation_config
        own = getattr(generation, "language", None) if getattr(generation, "is_multilingual", False) else "en"
        if own:
            return own.strip("<|>")
        return None

    @property
    def task(self) -> str:
        return getattr(self.network.generation_config, "task", None) or "transcribe"

    @property
    def prefix(self) -> list[int]:
        """For the test: English, transcribed without timestamps."""
        generation = self.network.generation_config
        is_multilingual = getattr(generation, "is_multilingual", False)
        middle = [generation.lang_to_id["<|en|>"], generation.task_to_id["transcribe"]] if is_multilingual else []
        return [generation.decoder_start_token_id, *middle, generation.no_timestamps_token_id]

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> Tensor:
        """[tokens, text tokens and the end token]: for each of these tokens, after those before it."""
        features = self.extractor(self.signal, sampling_rate=16_000, return_tensors="pt").input_features
        logits = self.network(features, decoder_input_ids=torch.tensor([[*self.prefix, *tokens[:-1]]])).logits
        return logits[0, len(self.prefix) - 1 :, : self.network.config.eos_token_id + 1]


@contextmanager
def stock_whisper(model: Recogniser, beside: Path) -> Iterator[StockWhisper]:
    """The folder is made on the disk of the export, since a large model may not fit among the temporary files."""
    with tempfile.TemporaryDirectory(dir=beside) as scratch, hub.quietly():
        export_hugging_face(model, Path(scratch), adapter_only=False)
        export = model.transformers_export()
        assert export is not None
        extractor = hub.transformers().AutoFeatureExtractor.from_pretrained(scratch)
        yield StockWhisper(Path(scratch), export.network, extractor, probe(2.0).waveforms[0].numpy())
