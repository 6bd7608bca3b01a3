"""A model's parts, with the inputs and outputs that sherpa-onnx binds by position."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.audio.features import HOP, SHERPA_OFFSET, WINDOW
from asr_train.export.tracing import TracedBatch
from asr_train.models.encoders.base import StreamingEncoder
from asr_train.models.encoders.front_end import FilterbankFrontEnd, Filterbanks
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.outputs import Encoded


def front_end_of(model: nn.Module) -> FilterbankFrontEnd | None:
    """Returns the model's filterbank front end, if it has exactly one."""
    found = [module for module in model.modules() if isinstance(module, FilterbankFrontEnd)]
    if len(found) == 1:
        return found[0]
    return None


class _GivenFilterbanks(Filterbanks):
    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        if self.as_sherpa:
            return waveforms + SHERPA_OFFSET
        return waveforms


@contextmanager
def _taking_filterbanks(front_end: FilterbankFrontEnd) -> Iterator[None]:
    """Makes any encoder with this front end take features in the place of its waveforms."""
    own = front_end.filterbanks
    front_end.filterbanks = _GivenFilterbanks(own.bins, own.as_sherpa)
    try:
        yield
    finally:
        front_end.filterbanks = own


class Graph(nn.Module):
    """One ONNX file. sherpa-onnx's classes are the blank and then the tokens of text; `classes` has our numbers."""

    def __init__(self, model: Any, head_name: str, classes: Tensor) -> None:
        super().__init__()
        self.model = model
        self.head_name = head_name
        self.classes = classes
        all_classes = set(range(len(model.tokenizer))) | {self.head.blank}
        self.silent = torch.tensor(sorted(all_classes.difference(classes[1:].tolist())))

    @property
    def head(self) -> Any:
        return self.model.named_heads()[self.head_name]

    def for_search(self, encoded: Encoded) -> Tensor:
        if isinstance(self.head, TransducerHead):
            return self.head.from_encoder(encoded.states)
        scores = self.head.log_probabilities(encoded)
        blank = scores[..., self.silent].amax(2, keepdim=True)  # to CTC, a token without text is as good as a blank
        return torch.cat([blank, scores[..., self.classes[1:]]], 2)


class WholeClips(Graph):
    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        front_end = front_end_of(self.model)
        assert front_end
        samples = frames * HOP
        if not front_end.filterbanks.as_sherpa:
            samples = samples + (WINDOW - HOP)
        with _taking_filterbanks(front_end):
            encoded = self.model.encode_batch(TracedBatch(features, samples), for_search=True)
        return self.for_search(encoded), encoded.lengths


class OneWaveform(Graph):
    def forward(self, waveforms: Tensor) -> Tensor:
        lengths = torch.full((1,), waveforms.shape[1])
        return self.for_search(self.model.encode_batch(TracedBatch(waveforms, lengths), for_search=True))


class OneChunk(Graph):
    """A streaming encoder. It poses as an LSTM of one layer, whose hidden state holds all caches; the cell is idle."""

    def __init__(self, model: Any, head_name: str, classes: Tensor) -> None:
        super().__init__(model, head_name, classes)
        self.shapes = [cache.shape[1:] for cache in model.streaming_encoder.first_state(torch.zeros(1))]
        self.sizes = [math.prod(shape) for shape in self.shapes]

    def forward(self, features: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoder: StreamingEncoder = self.model.streaming_encoder
        parts = hidden[0].split(self.sizes, 1)
        caches = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        states, caches = encoder.step(features + SHERPA_OFFSET, caches)
        next_hidden = torch.cat([cache.flatten(1) for cache in caches], 1)[None]
        return self.head.from_encoder(states), next_hidden, 0 * cell
