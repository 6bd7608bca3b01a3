"""Distillation: from the teacher's logits where they line up with the student's, or else from its transcripts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from asr_train.checkpoint.start import StartingPoint
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus, fingerprints
from asr_train.engine.frozen import freeze
from asr_train.inference.config import DecodingConfig, stored_decoding
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.outputs import Predictions, Term
from asr_train.objectives.builder import ObjectiveBuilder, OtherModel, RunContext
from asr_train.objectives.config import DistillConfig
from asr_train.objectives.contract import Evaluating, LossTerm, Objective, Supervised, WithTerm
from asr_train.objectives.labelling import FINGERPRINT_KEY, Labeller
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_PREFIX = "distill_"


class DivergenceTerm(LossTerm):
    """T² KL(teacher ‖ model), for each of the model's own terms in `names`.

    It takes the share `weight` of that term's coefficient, and leaves the term the rest.
    """

    takes_windows = True

    def __init__(self, teacher: Forward, names: Sequence[str], weight: float, temperature: float) -> None:
        self.teacher = teacher
        self.names = names
        self.weight = weight
        self.temperature = temperature

    def prepare(self, evaluating: Evaluating, batches: Sequence[Batch]) -> list[dict[str, Predictions]]:
        found = [self.teacher(_predictions, batch) for batch in batches]
        return [{name: each[name] for name in self.names} for each in found]

    def counts(self, model: Recogniser, batch: Batch, prepared: dict[str, Predictions]) -> dict[str, Tensor]:
        return {_PREFIX + name: taught.lengths for name, taught in prepared.items()}

    def losses(
        self, model: Recogniser, batch: Batch, prepared: dict[str, Predictions], earlier: Mapping[str, Term]
    ) -> dict[str, Term]:
        if not all(name in earlier for name in self.names):  # the objective does not use the model's own loss
            earlier = model.losses(batch)
        terms = {}
        for name, taught in prepared.items():
            own = earlier[name]
            assert own.predictions is not None
            divergences = taught.divergences(own.predictions, self.temperature)
            sums = self.temperature**2 * taught.real_sums(divergences, batch)
            terms[_PREFIX + name] = _scaled(own._replace(sums=sums), self.weight)
            terms[name] = _scaled(own, 1 - self.weight)
        return terms


class FromTranscripts(Objective):
    """The model's own loss, with `weight` on the mean over model-labelled rows and the rest on that over the others."""

    takes_windows = True

    def __init__(self, config: DistillConfig) -> None:
        self.weight = config.weight

    def counts(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Tensor]:
        taught = _model_labelled(batch)
        counts = model.counts(batch)
        given = {name: each * ~taught for name, each in counts.items()}
        labelled = {_PREFIX + name: each * taught for name, each in counts.items()}
        return given | labelled

    def losses(self, model: Recogniser, batch: Batch, prepared: None) -> dict[str, Term]:
        taught = batch.on_device(_model_labelled(batch))
        terms = {}
        for name, term in model.losses(batch).items():
            terms[name] = _scaled(term._replace(sums=term.sums.where(~taught, 0)), 1 - self.weight)
            terms[_PREFIX + name] = _scaled(term._replace(sums=term.sums.where(taught, 0)), self.weight)
        return terms


class DistillBuilder(ObjectiveBuilder):
    config: DistillConfig

    def __init__(self, config: DistillConfig, run: RunContext) -> None:
        super().__init__(config, run)
        name = str(config.teacher)
        teacher = self.open_other_model(name, "objective.teacher", config.language or run.language)
        self.teacher = teacher.model
        if config.language and self.teacher.default_language != config.language:
            raise UserError(f"objective.language has no effect: {name} takes no language, or has its own. Remove it.")
        decoding = stored_decoding(teacher.metadata.decoding, teacher.folder, {})
        self.forward = freeze(self.teacher, run.setup, run.ranks)
        transcriber = Transcriber(self.teacher, decoding, confidence=True)
        key = _transcripts_key(teacher, decoding)
        self.labeller = Labeller(run, name, key, transcriber, self.forward, config.min_confidence)
        self.given: list[Corpus] = []
        self.shared_terms: list[str] = []  # those whose logits are distilled; if none, transcripts are

    def label(self, corpora: list[Corpus]) -> list[Corpus]:
        self.given = corpora
        return self.labeller.label(corpora, transcribed_too=False)

    def needs_unchanged(self, tokenizer: Tokenizer) -> bool:
        return self.config.targets != "transcripts" and tokenizer.fingerprint == self.teacher.tokenizer.fingerprint

    def corpora_for(self, model: Recogniser, labelled: list[Corpus]) -> list[Corpus]:
        # Only shapes are compared, so it does no harm that the student has no values yet.
        names, obstacle = comparable_terms(model.eval(), plain_forward(model), self.teacher, self.forward)
        if self.config.targets == "logits" and not names:
            raise UserError(f"objective.targets=logits cannot compare student and teacher: {obstacle}. Set it to auto.")
        if names and self.config.targets != "transcripts":
            self.shared_terms = names
            corpora = self._for_logits(labelled)
        else:
            corpora = self._for_transcripts(obstacle)
        self.fingerprint |= fingerprints(FINGERPRINT_KEY, corpora)
        return corpora

    def build(self, model: Recogniser, start: StartingPoint, corpora: list[Corpus]) -> Objective:
        if self.shared_terms:
            term = DivergenceTerm(self.forward, self.shared_terms, self.config.weight, self.config.temperature)
            return WithTerm(Supervised(), term)
        return FromTranscripts(self.config)

    def _for_logits(self, labelled: list[Corpus]) -> list[Corpus]:
        if self.config.min_confidence and all(one is other for one, other in zip(self.given, labelled, strict=True)):
            raise UserError("objective.min_confidence has nothing to filter: all rows have transcripts. Remove it.")
        for corpus in labelled:
            self.teacher.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=False)
        logger.info("Distilling from the teacher's logits for: %s", ", ".join(self.shared_terms))
        return labelled

    def _for_transcripts(self, obstacle: str) -> list[Corpus]:
        why = f", since {obstacle}" if obstacle else ""
        if self.config.temperature != 1:
            raise UserError(
                f"objective.temperature acts on logits, but the teacher's transcripts are used{why}. Remove it."
            )
        logger.info("Distilling from the teacher's transcripts%s", why)
        return self.labeller.label(self.given, transcribed_too=True)


def _transcripts_key(teacher: OtherModel, decoding: DecodingConfig) -> int:
    """A hash of all that decides a teacher's transcripts, by which runs share them. Its place is no part of that."""
    places = teacher.model.config.source_keys
    settings = {key: value for key, value in teacher.metadata.model.items() if key not in places}
    return derive_seed(teacher.weights, settings, teacher.metadata.state, decoding.identity())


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
    if not names:
        return [], "their frame rates or special tokens differ"
    return names, ""


def _predictions(model: Recogniser, batch: Batch) -> dict[str, Predictions]:
    terms = model.losses(replace(batch, needs_predictions=True))
    return {name: term.predictions for name, term in terms.items() if term.predictions is not None}


def _model_labelled(batch: Batch) -> Tensor:
    return torch.tensor([row.utterance.model_labelled for row in batch.rows])


def _scaled(term: Term, share: float) -> Term:
    if term.coefficient is None:
        return Term(term.sums, None)
    return Term(term.sums, term.coefficient * share)
