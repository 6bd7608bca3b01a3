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
    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded: ...

    @abstractmethod
    def output_frames(self, samples: Any) -> Any:
        """The number of frames that the encoder gives, for a tensor or an array of lengths."""

    @abstractmethod
    def named_heads(self) -> dict[str, Head]: ...

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts: dict[str, Tensor] = {}
        for head in self.named_heads().values():
            counts |= head.counts(batch)
        return counts

    def losses(self, batch: Batch) -> dict[str, Term]:
        views = max(map(self._views_for, self.named_heads().values()))
        return self.losses_from(self.encode_batch(batch.as_views(views)), batch)

    def losses_from(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        for head in self.named_heads().values():
            terms |= head.losses(encoded.first_rows(self._views_for(head) * len(batch.rows)), batch)
        return terms | dict(encoded.first_rows(len(batch.rows)).terms)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        frames = self.output_frames(samples)
        return np.logical_and.reduce([head.fits(frames, tokens, repeats) for head in self.named_heads().values()])

    def training_cost(self, samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        frames = self.output_frames(samples)
        return sum((head.cost(frames, tokens) for head in self.named_heads().values()), self.cost(samples))

    def products_a_sample(self, encoder: nn.Module) -> float:
        """The multiplications that an encoder makes for a sample of audio: roughly one a weight in each frame."""
        samples = 10 * SAMPLE_RATE
        weights = max(1, sum(weight.numel() for weight in encoder.parameters()))
        return weights * int(self.output_frames(np.array([samples]))[0]) / samples

    def _views_for(self, head: Head) -> int:
        if self.training:
            return head.views
        return 1
