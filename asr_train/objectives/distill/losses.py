"""The losses of distillation: on the teacher's logits where they line up with the student's, or on its transcripts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import FILLER, Batch, Row, length_mask
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Predictions, Term
from asr_train.objectives.config import DistillConfig
from asr_train.objectives.contract import Evaluating, Objective

_PREFIX = "distill_"


class FromLogits(Objective):
    """For each of `names`, (1 - weight) times the model's term and weight times T² KL(teacher ‖ student)."""

    takes_windows = True

    def __init__(self, config: DistillConfig, teacher: Forward, names: Sequence[str]) -> None:
        self.config = config
        self.teacher = teacher
        self.names = names

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[dict[str, Predictions]]:
        found = [self.teacher(_predictions, batch) for batch in batches]
        return [{name: each[name] for name in self.names} for each in found]

    def counts(self, model: Recogniser, batch: Batch, prepared: dict[str, Predictions]) -> dict[str, Tensor]:
        return model.counts(batch) | {_PREFIX + name: taught.lengths for name, taught in prepared.items()}

    def losses(self, model: Recogniser, batch: Batch, prepared: dict[str, Predictions]) -> dict[str, Term]:
        terms = model.losses(batch)
        weight = self.config.weight
        temperature = self.config.temperature
        for name, taught in prepared.items():
            own = terms[name]
            assert own.predictions is not None
            student, teacher = (
                (each.logits.float() / temperature).log_softmax(-1) for each in (own.predictions, taught)
            )
            divergences = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
            real = length_mask(batch.on_device(taught.lengths), divergences.shape[1])
            terms[_PREFIX + name] = _scaled(
                own._replace(sums=temperature**2 * divergences.where(real, 0).sum(1)), weight
            )
            terms[name] = _scaled(own, 1 - weight)
        return terms


class FromTranscripts(Objective):
    """The model's own loss, with `weight` on the mean over model-labelled rows and the rest on that over the others."""

    takes_windows = True

    def __init__(self, config: DistillConfig) -> None:
        self.weight = config.weight

    def counts(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Tensor]:
        taught = _model_labelled(batch)
        counts = model.counts(batch)
        return {name: each * ~taught for name, each in counts.items()} | {
            _PREFIX + name: each * taught for name, each in counts.items()
        }

    def losses(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Term]:
        taught = batch.on_device(_model_labelled(batch))
        terms = {}
        for name, term in model.losses(batch).items():
            terms[name] = _scaled(term._replace(sums=term.sums.where(~taught, 0)), 1 - self.weight)
            terms[_PREFIX + name] = _scaled(term._replace(sums=term.sums.where(taught, 0)), self.weight)
        return terms


def comparable_terms(
    student: Recogniser, student_forward: Forward, teacher: Recogniser, teacher_forward: Forward
) -> tuple[list[str], str]:
    """The terms whose predictions line up; and if there are none, why."""
    if student.tokenizer.fingerprint != teacher.tokenizer.fingerprint:
        return [], "their vocabularies differ (tokenizer.path=TEACHER gives a new student the teacher's)"
    # Odd lengths, so that frame rates which differ only in their rounding are told apart too.
    rows = [Row(FILLER.utterance, SAMPLE_RATE // 4 + 211 * number) for number in range(3)]
    batch = Batch.of([torch.zeros(row.samples) for row in rows], rows)
    own = student_forward(_predictions, batch)
    taught = teacher_forward(_predictions, batch)
    shared = [name for name in own if name in taught]
    if not shared:
        return [], "they have no kind of output in common"
    names = [
        name
        for name in shared
        if own[name].logits.shape == taught[name].logits.shape and torch.equal(own[name].lengths, taught[name].lengths)
    ]
    return names, "" if names else "their frame rates or special tokens differ"


def _predictions(model: Recogniser, batch: Batch) -> dict[str, Predictions]:
    return {name: term.predictions for name, term in model.losses(batch).items() if term.predictions is not None}


def _model_labelled(batch: Batch) -> Tensor:
    return torch.tensor([row.utterance.model_labelled for row in batch.rows])


def _scaled(term: Term, share: float) -> Term:
    return Term(term.sums, term.coefficient and term.coefficient * share)
