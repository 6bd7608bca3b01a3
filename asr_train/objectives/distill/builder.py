"""Sets up distillation: the teacher, its transcripts, and which of the two ways to learn from it."""

import logging
from dataclasses import asdict
from pathlib import Path

from asr_train import migrations
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus, fingerprints
from asr_train.engine.frozen import freeze
from asr_train.inference.config import stored_decoding
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.models.contract import Recogniser
from asr_train.objectives.builder import ObjectiveBuilder, RunContext, Start
from asr_train.objectives.config import DistillConfig
from asr_train.objectives.contract import Objective
from asr_train.objectives.distill.labelling import Labeller
from asr_train.objectives.distill.losses import FromLogits, FromTranscripts, comparable_terms
from asr_train.storage.files import cache_folder, checksum
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


class DistillBuilder(ObjectiveBuilder):
    config: DistillConfig

    def __init__(self, config: DistillConfig, run: RunContext) -> None:
        super().__init__(config, run)
        name = str(config.teacher)
        language = config.language or run.language
        self.teacher, metadata, folder, weights = self.open_other_model(name, "objective.teacher", language)
        if config.language and getattr(self.teacher.config, "language", None) != config.language:
            raise UserError(f"objective.language has no effect: {name} takes no language, or has its own. Remove it.")
        decoding = stored_decoding(metadata.decoding, folder, {})
        self.fingerprint = {"objective.teacher": {"weights": weights}}
        self.forward = freeze(self.teacher, run.setup, run.ranks)
        # A run finds its transcripts again by this key, so a moved teacher or a new release must not change it.
        incidental = (*self.teacher.config.source_keys, *migrations.LATER_MODEL_SETTINGS)
        settings = {key: value for key, value in metadata.model.items() if key not in incidental}
        search = migrations.without_later_decoding(asdict(decoding)) | {
            "lm": decoding.lm and checksum(Path(decoding.lm))
        }
        self.labeller = Labeller(
            name=name,
            key=derive_seed(weights, settings, search),
            precision=run.setup.precision,
            transcriber=Transcriber(self.teacher, decoding, confidence=True),
            forward=self.forward,
            min_confidence=config.min_confidence,
            ranks=run.ranks,
            run_folder=run.folder,
            cache=cache_folder(run.data.cache_dir),
            allow_commands=run.data.allow_commands,
            workers=run.data.workers(run.ranks.device.type == "cuda"),
            retry_policy=run.retry_policy,
            measured=run.measured,
        )
        self.given: list[Corpus] = []
        self.shared_terms: list[str] = []  # those whose logits are distilled; if none, transcripts are

    def label(self, corpora: list[Corpus]) -> list[Corpus]:
        self.given = corpora
        return [self.labeller.label(corpus, transcribed_too=False) for corpus in corpora]

    def needs_unchanged(self, tokenizer: Tokenizer) -> bool:
        return self.config.targets != "transcripts" and tokenizer.fingerprint == self.teacher.tokenizer.fingerprint

    def corpora_for(self, model: Recogniser, labelled: list[Corpus]) -> list[Corpus]:
        # Only shapes are compared, so it does no harm that the student has no values yet.
        names, obstacle = comparable_terms(model.eval(), plain_forward(model), self.teacher, self.forward)
        if self.config.targets == "logits" and not names:
            raise UserError(f"objective.targets=logits cannot compare student and teacher: {obstacle}. Set it to auto.")
        self.shared_terms = [] if self.config.targets == "transcripts" else names
        corpora = self._for_logits(labelled) if self.shared_terms else self._for_transcripts(obstacle)
        self.fingerprint |= fingerprints("model_labelled", corpora)
        return corpora

    def build(self, model: Recogniser, start: Start, corpora: list[Corpus]) -> Objective:
        if self.shared_terms:
            return FromLogits(self.config, self.forward, self.shared_terms)
        return FromTranscripts(self.config)

    def _for_logits(self, labelled: list[Corpus]) -> list[Corpus]:
        if self.config.min_confidence and all(one is other for one, other in zip(self.given, labelled, strict=True)):
            raise UserError("objective.min_confidence has nothing to filter: all rows have transcripts. Remove it.")
        for corpus in labelled:
            self.teacher.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
        logger.info("Distilling from the teacher's logits for: %s", ", ".join(self.shared_terms))
        return labelled

    def _for_transcripts(self, obstacle: str) -> list[Corpus]:
        why = f", since {obstacle}" if obstacle else ""
        if self.config.temperature != 1:
            raise UserError(
                f"objective.temperature acts on logits, but the teacher's transcripts are used{why}. Remove it."
            )
        logger.info("Distilling from the teacher's transcripts%s", why)
        return [self.labeller.label(corpus, transcribed_too=True) for corpus in self.given]
