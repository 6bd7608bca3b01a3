"""Nemotron as a stream in sherpa-onnx. Its predictor and joiner are written as Parakeet's are."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.audio.features import HOP
from asr_train.core.batch import Batch
from asr_train.export.parakeet import ParakeetGraphs
from asr_train.export.sherpa_features import Filterbank, FromSherpa
from asr_train.export.sherpa_pretrained import HALF_A_FRAME, write_transducer_parts
from asr_train.models.chunks import CLOSING_SILENCE
from asr_train.models.families.general.nemotron import Nemotron
from asr_train.models.families.general.nemotron_encoder import Past, over_a_chunk
from asr_train.models.language import AUTO

_OUTPUTS = (
    "outputs",
    "encoded_lengths",
    "cache_last_channel_next",
    "cache_last_time_next",
    "cache_last_channel_next_len",
)


def write_nemotron(graphs: ParakeetGraphs, chunk_ms: int) -> dict[str, Any]:
    """Returns how transcribe.py must load the graphs."""
    model = graphs.model
    assert isinstance(model, Nemotron)
    samples = model.reader.chunk_of(chunk_ms) * model.hop
    graph = _OneChunk(model, samples // HOP)
    metadata = write_transducer_parts(graphs) | {"window_size": graph.frames, "chunk_shift": graph.frames}
    for cache, shape in graph.cache_shapes.items():
        metadata |= {f"{cache}_dim{axis}": size for axis, size in enumerate(shape, 1)}
    if model.prompts:
        metadata |= {"prompt_dictionary": json.dumps(model.prompts), "auto_prompt_id": model.prompts[AUTO]}
    inputs = 6 if model.prompts else 5
    graphs.write("encoder", graph, graph.example, [(0,)] * inputs, _OUTPUTS, metadata)
    return {
        "recogniser": "OnlineRecognizer",
        "factory": "from_transducer",
        "options": {"feature_dim": graph.front_end.given.bins},
        "lead_samples": HALF_A_FRAME,
        "chunk_samples": samples,
        "least_silence": CLOSING_SILENCE,
    }


class _OneChunk(nn.Module):
    """sherpa-onnx only hands the caches back, so the second can hold the inputs of all convolutions, flattened."""

    def __init__(self, model: Nemotron, frames: int) -> None:
        """`frames` are those of the features."""
        super().__init__()
        self.model = model
        self.frames = frames
        filterbank = Filterbank(model.extractor.feature_size)
        self.front_end = FromSherpa(filterbank, filterbank)
        _, past = over_a_chunk(model.speech_encoder, torch.zeros(1, frames, filterbank.bins), None)
        self.shapes = [each.shape[1:] for each in past.convolutions]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.cache_shapes = {"cache_last_channel": past.attention.shape[1:], "cache_last_time": (1, 1, sum(self.sizes))}
        self._random = torch.Generator().manual_seed(0)

    def example(self, batch: Batch) -> dict[str, Tensor]:
        rows = len(batch.rows)
        features = self.front_end.example(batch.waveforms)
        inputs = {
            "audio_signal": features[:, :, torch.arange(self.frames) % features.shape[2]],
            "length": torch.full((rows,), self.frames),
            **{name: torch.randn(rows, *shape, generator=self._random) for name, shape in self.cache_shapes.items()},
            "cache_last_channel_len": torch.arange(rows),
        }
        if self.model.prompts:
            inputs["prompt_index"] = torch.arange(rows)
        return inputs

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        attention: Tensor,
        flattened: Tensor,
        frames: Tensor,
        prompt_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """[rows, bins, feature frames] -> [rows, width, frames], their number, and the next caches"""
        parts = flattened.flatten(1).split(self.sizes, 1)
        convolutions = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        past = Past(attention, convolutions, frames)
        states, past = over_a_chunk(self.model.speech_encoder, self.front_end.log_mels(features).mT, past)
        flattened = torch.cat([each.flatten(1) for each in past.convolutions], 1)[:, None, None]
        output = self.model.for_the_joiner(states, prompt_ids).mT
        return output, lengths // (self.model.hop // HOP), past.attention, flattened, past.frames
