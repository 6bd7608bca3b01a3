"""Training on transcripts, with the model's own loss."""

from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.data.corpus import Corpus
from asr_train.models.contract import Recogniser
from asr_train.models.outputs import Term
from asr_train.objectives.builder import ObjectiveBuilder, Start
from asr_train.objectives.contract import Objective


class Supervised(Objective):
    takes_windows = True

    def counts(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Tensor]:
        return model.counts(batch)

    def losses(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Term]:
        return model.losses(batch)


class SupervisedBuilder(ObjectiveBuilder):
    def build(self, model: Recogniser, start: Start, corpora: list[Corpus]) -> Objective:
        return Supervised()
