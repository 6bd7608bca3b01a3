"""A model as an encoder and heads. A batch is encoded once, whatever the heads then do with it."""

from abc import abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.contract import Recogniser
from asr_train.models.heads.base import Head
from asr_train.models.outputs import Encoded, Term


class ComposedModel(Recogniser):
    @abstractmethod
    def encode(self, batch: Batch) -> Encoded: ...

    @abstractmethod
    def output_frames(self, samples: Any) -> Any:
        """How many frames the encoder gives, for a tensor or an array of lengths."""

    @abstractmethod
    def named_heads(self) -> dict[str, Head]: ...

    @property
    def generates(self) -> bool:
        return "decoder" in self.named_heads()

    def encode_for_heads(self, batch: Batch) -> Encoded:
        return self.encode(batch)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {name: counts for head in self.named_heads().values() for name, counts in head.counts(batch).items()}

    def losses(self, batch: Batch) -> dict[str, Term]:
        views = max(head.views for head in self.named_heads().values()) if self.training else 1
        return self.losses_from(self.encode_for_heads(batch.as_views(views)), batch)

    def losses_from(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        for head in self.named_heads().values():
            views = head.views if self.training else 1
            terms |= head.losses(encoded.first_rows(views * len(batch.rows)), batch)
        return terms | dict(encoded.first_rows(len(batch.rows)).terms)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        frames = self.output_frames(samples)
        return np.logical_and.reduce([head.fits(frames, tokens, repeats) for head in self.named_heads().values()])

    def training_cost(self, samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        frames = self.output_frames(samples)
        return sum((head.cost(frames, tokens) for head in self.named_heads().values()), self.cost(samples))

    def products_a_sample(self, encoder: nn.Module) -> float:
        """Roughly how many multiplications it makes for a sample of audio: one for each weight in each frame."""
        samples = 10 * SAMPLE_RATE
        weights = max(1, sum(weight.numel() for weight in encoder.parameters()))
        return weights * int(self.output_frames(np.array([samples]))[0]) / samples
