"""Heads for a user's model that is written as one piece, with `ctc_scores` or `start_generation` as its methods.

Such a model computes its own losses, so these heads serve only decoding, DPO and GRPO.
"""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.heads.base import Policy
from asr_train.models.heads.ctc import Ctc
from asr_train.models.outputs import Encoded, Term
from asr_train.search.generation import Generation


@runtime_checkable
class ScoresTranscripts(Protocol):
    """What DPO and GRPO need of a user's decoder, besides `start_generation`."""

    end: int

    def token_logits(self, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor: ...

    def start_sampling(self, batch: Batch) -> Generation: ...


class OwnCtc(Ctc):
    """The head for `ctc_scores`. That takes the place of an encoder, so the states are log-probabilities already."""

    def __init__(self, blank: int) -> None:
        self.blank = blank

    def log_probabilities(self, encoded: Encoded) -> Tensor:
        return encoded.states


class OwnDecoder(Autoregressive):
    """The head for `start_generation`. Each of the model's methods encodes the batch for itself."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.scores_transcripts = isinstance(model, ScoresTranscripts)
        if self.scores_transcripts:
            self.end = model.end

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.counts(batch)

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        return self.model.losses(batch)

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        return self.model.start_generation(batch)

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        return self.model.start_sampling(batch)

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        return self.model.token_logits(batch, targets, owners)

    def as_policy(self) -> Policy | None:
        if self.scores_transcripts:
            return super().as_policy()
        return None
