"""What an encoder must offer to read live audio a chunk at a time, with a cache."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from asr_train.audio.features import HOP
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.encoders.front_end import TAIL
from asr_train.models.outputs import Encoded

CLOSING_SILENCE = TAIL * HOP  # samples after a stream


class ChunkReader(ABC):
    """A chunk is counted in the encoder's own frames."""

    frame_samples: int
    overlap: int  # samples that a chunk shares with the next, for the windows of its features

    @abstractmethod
    def lead_in(self, samples: np.ndarray) -> np.ndarray:
        """What the first features get from before a recording that starts with these samples."""

    @abstractmethod
    def read(self, chunk: Batch, cache: Any) -> tuple[Tensor, Any]:
        """The states of a chunk with its overlap, and what must be remembered. The first chunk has no cache."""

    @abstractmethod
    def masked(self, batch: Batch, chunk: int) -> Encoded:
        """Whole clips in one pass, in which each frame sees only what it would see in `read`."""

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
        return -(-(samples + CLOSING_SILENCE) // (chunk * self.frame_samples))

    def as_streams(self, batch: Batch, chunk: int) -> Encoded:
        """The states that each clip would get as a stream, from one pass."""
        frames = self.chunks_for(batch.lengths, chunk) * chunk
        lengths = (frames * self.frame_samples + self.overlap).tolist()
        rows = tuple(replace(row, samples=samples) for row, samples in zip(batch.rows, lengths, strict=True))
        waveforms = F.pad(batch.waveforms, (0, max(lengths) - batch.waveforms.shape[1]))
        return Encoded(self.masked(replace(batch, waveforms=waveforms, rows=rows), chunk).states, frames)
