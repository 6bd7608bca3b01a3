"""What an encoder offers."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.features import HOP, WINDOW
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.encoders.front_end import TAIL, FilterbankFrontEnd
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


class StreamingEncoder(Encoder):
    """An encoder that can also read audio a chunk at a time. A chunk is counted in its own frames."""

    front_end: FilterbankFrontEnd
    frame_samples: int

    @abstractmethod
    def first_state(self, like: Tensor) -> list[Tensor]:
        """The state before any audio: zeros, with the rows and the device of `like`."""

    @abstractmethod
    def step(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A chunk's filterbanks -> its states, and what must be remembered, in the shapes that it had before."""

    @abstractmethod
    def masked(self, batch: Batch, chunk: int) -> Encoded:
        """Whole clips in one pass, in which each frame sees only what it would see in `step`."""

    @property
    def frame_ms(self) -> int:
        return self.frame_samples * 1000 // SAMPLE_RATE

    def chunk_of(self, milliseconds: int) -> int:
        if milliseconds % self.frame_ms:
            raise UserError(
                f"A chunk of {milliseconds} ms is no whole number of this model's frames. "
                f"Choose a multiple of {self.frame_ms}."
            )
        return milliseconds // self.frame_ms

    def chunks_for(self, samples: Any, chunk: int) -> Any:
        """The number of chunks in a stream of this length. It ends with silence, which fills its last chunk."""
        return -(-(samples + TAIL * HOP) // (chunk * self.frame_samples))

    def as_streams(self, batch: Batch, chunk: int) -> Encoded:
        """The states that each clip would get as a stream, from one pass."""
        frames = self.chunks_for(batch.lengths, chunk) * chunk
        lengths = (frames * self.frame_samples + WINDOW - HOP).tolist()
        rows = tuple(replace(row, samples=samples) for row, samples in zip(batch.rows, lengths, strict=True))
        waveforms = F.pad(batch.waveforms, (0, max(lengths) - batch.waveforms.shape[1]))
        return Encoded(self.masked(replace(batch, waveforms=waveforms, rows=rows), chunk).states, frames)
