"""What an encoder offers."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from asr_train.audio.features import HOP, WINDOW
from asr_train.core.batch import Batch
from asr_train.models.chunks import ChunkReader
from asr_train.models.encoders.front_end import FilterbankFrontEnd
from asr_train.models.outputs import Encoded


class Encoder(nn.Module, ABC):
    """A network from audio to states, built from the model's config. No clip's states may depend on other clips."""

    width: int  # of a state
    skips_parameters = False  # true if a block may leave some of its parameters unused
    tracing_obstacle: str | None = None  # why it cannot be exported as one graph

    @abstractmethod
    def forward(self, batch: Batch) -> Encoded: ...

    @abstractmethod
    def output_frames(self, samples: Any) -> Any:
        """How many states it gives for clips of these lengths, which come as a tensor or as an array."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The units of sharding, recomputation and compilation. Every forward pass must call each of them."""

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """[rows] on the host for each term in `Encoded.terms`: what each row adds to its denominator."""
        return {}


class StreamingEncoder(Encoder, ChunkReader):
    """An encoder over our filterbanks that can also read them a chunk at a time."""

    front_end: FilterbankFrontEnd
    overlap = WINDOW - HOP

    @abstractmethod
    def first_state(self, like: Tensor) -> list[Tensor]:
        """The state before any audio: zeros, with the rows and the device of `like`."""

    @abstractmethod
    def step(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A chunk's filterbanks -> its states, and what must be remembered, in the shapes that it had before."""

    def lead_in(self, samples: np.ndarray) -> np.ndarray:
        return samples[: self.front_end.filterbanks.lead][::-1]

    def read(self, chunk: Batch, cache: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        features = self.front_end.filterbanks.within(chunk.waveforms)
        return self.step(features, cache or self.first_state(features))
