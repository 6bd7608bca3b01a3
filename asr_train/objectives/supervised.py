"""Training on transcripts, with the model's own loss."""

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.models.contract import Forward, Recogniser, Term


class Supervised:
    def prepare(self, forward: Forward, batch: Batch) -> None:
        return None

    def counts(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Tensor]:
        return model.counts(batch)

    def losses(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Term]:
        return model.losses(batch)
