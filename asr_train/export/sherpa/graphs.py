"""A model's parts, with the inputs and outputs that sherpa-onnx binds by position.

Its classes are the blank and then the tokens that are text. `classes` has our number for each of them.
"""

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


class _GivenFilterbanks(Filterbanks):
    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        if self.as_sherpa:
            return waveforms + SHERPA_OFFSET
        return waveforms


@contextmanager
def _taking_filterbanks(front_end: FilterbankFrontEnd) -> Iterator[None]:
    """So that any encoder with our front end takes features in the place of its waveforms."""
    own = front_end.filterbanks
    front_end.filterbanks = _GivenFilterbanks(own.bins, own.as_sherpa)
    try:
        yield
    finally:
        front_end.filterbanks = own


class _Part(nn.Module):
    def __init__(self, model: Any, classes: Tensor) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.silent = torch.tensor(sorted({*range(len(model.tokenizer)), self.head.blank} - {*classes[1:].tolist()}))

    @property
    def head(self) -> Any:
        return next(iter(self.model.named_heads().values()))

    def for_search(self, encoded: Encoded) -> Tensor:
        if isinstance(self.head, TransducerHead):
            return self.head.from_encoder(encoded.states)
        scores = self.head.log_probabilities(encoded)
        # To CTC, a token without text is as good as a blank.
        return torch.cat([scores[..., self.silent].amax(2, keepdim=True), scores[..., self.classes[1:]]], 2)


class WholeClips(_Part):
    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        (front_end,) = (each for each in self.model.modules() if isinstance(each, FilterbankFrontEnd))
        samples = frames * HOP + (0 if front_end.filterbanks.as_sherpa else WINDOW - HOP)
        with _taking_filterbanks(front_end):
            encoded = self.model.encode_for_search(TracedBatch(features, samples))
        return self.for_search(encoded), encoded.lengths


class OneWaveform(_Part):
    def forward(self, waveforms: Tensor) -> Tensor:
        lengths = torch.full((1,), waveforms.shape[1])
        return self.for_search(self.model.encode_for_search(TracedBatch(waveforms, lengths)))


class OneChunk(_Part):
    """sherpa-onnx takes it for an LSTM of one layer, whose hidden state holds all our caches and whose cell is idle."""

    def __init__(self, model: Any, classes: Tensor) -> None:
        super().__init__(model, classes)
        self.shapes = [each.shape[1:] for each in model.streaming_encoder.first_state(torch.zeros(1))]
        self.sizes = list(map(math.prod, self.shapes))

    def forward(self, features: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoder: StreamingEncoder = self.model.streaming_encoder
        parts = zip(hidden[0].split(self.sizes, 1), self.shapes, strict=True)
        states, state = encoder.step(features + SHERPA_OFFSET, [part.unflatten(1, shape) for part, shape in parts])
        return self.head.from_encoder(states), torch.cat([each.flatten(1) for each in state], 1)[None], 0 * cell


class Predictor(_Part):
    def forward(self, contexts: Tensor) -> Tensor:
        """Before the first token, the context is -1 and then the blank."""
        return self.head.from_predictor(self.head.predict(self.classes[contexts.clamp_min(0)]))


class Joiner(_Part):
    def forward(self, heard: Tensor, expected: Tensor) -> Tensor:
        return self.head.join(heard, expected).index_select(1, self.classes)
