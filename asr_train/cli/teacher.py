"""Sets up distillation: the teacher, its transcripts, and which of the two ways to learn from it."""

import logging
from dataclasses import asdict
from pathlib import Path

from asr_train.checkpoint.layout import find_model
from asr_train.config import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.files import checksum
from asr_train.core.seeds import derive_seed
from asr_train.data.cache import cache_folder
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder
from asr_train.decoding.config import stored_decoding
from asr_train.decoding.transcribe import Transcriber, plain_forward
from asr_train.engine.base import EngineSetup
from asr_train.engine.frozen import freeze
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.models.folder import ModelCard
from asr_train.models.loading import open_model
from asr_train.models.weights import weights_hash
from asr_train.objectives.config import DistillConfig
from asr_train.objectives.contract import Objective
from asr_train.objectives.distill import FromLogits, FromTranscripts, comparable_terms
from asr_train.training.labelling import Labeller

logger = logging.getLogger(__name__)


def open_other_model(name: str, key: str, trust_code: bool, language: str | None) -> tuple[Recogniser, ModelCard, Path]:
    """The model that the setting `key` names, and its folder. `language` serves a Whisper that has none of its own."""
    try:
        found = find_model(name)
        model, card = open_model(found, trust_code, language=language)
    except UserError as error:
        raise UserError(f"{key}: {str(error).replace('pass --trust-code', 'set objective.trust_code=true')}") from error
    return model, card, Path(found)


class Teacher:
    def __init__(self, run: RunConfig, setup: EngineSetup, ranks: Ranks) -> None:
        self.config: DistillConfig = run.objective
        config, name = self.config, str(run.objective.teacher)
        language = config.language or getattr(run.model, "language", None)
        self.model, card, folder = open_other_model(name, "objective.teacher", config.trust_code, language)
        if config.language and getattr(self.model.config, "language", None) != config.language:
            raise UserError(f"objective.language has no effect: {name} takes no language, or has its own. Remove it.")
        decoding, weights = stored_decoding(card.decoding, folder, {}), weights_hash(self.model.weights())
        self.fingerprint = {"objective.teacher": {"weights": weights}}
        self.forward = freeze(self.model, setup, ranks.device)
        settings = {
            key: value for key, value in asdict(self.model.config).items() if key not in ("pretrained", "encoder")
        }
        search = asdict(decoding) | {"lm": decoding.lm and checksum(Path(decoding.lm))}
        self.labeller = Labeller(
            name=name,
            key=derive_seed(weights, settings, search),
            precision=setup.precision,
            transcriber=Transcriber(self.model, decoding),
            forward=self.forward,
            encoder=TextEncoder(card.text, self.model.tokenizer),
            min_confidence=config.min_confidence,
            ranks=ranks,
            run_folder=Path(run.output_dir),
            cache=cache_folder(run.data.cache_dir),
            allow_commands=run.data.allow_commands,
        )

    def fill_in(self, corpora: list[Corpus]) -> list[Corpus]:
        """With the teacher's transcripts where there were none."""
        return [self.labeller.label(corpus, transcribed_too=False) for corpus in corpora]

    def teach(self, student: Recogniser, given: list[Corpus], filled: list[Corpus]) -> tuple[Objective, list[Corpus]]:
        """The objective, and the corpora to train on."""
        config = self.config
        names, obstacle = comparable_terms(student.eval(), plain_forward(student), self.model, self.forward)
        if config.targets == "logits" and not names:
            raise UserError(f"objective.targets=logits cannot compare student and teacher: {obstacle}. Set it to auto.")
        if names and config.targets != "transcripts":
            if config.min_confidence and all(one is other for one, other in zip(given, filled, strict=True)):
                raise UserError("objective.min_confidence has nothing to filter: all rows have transcripts. Remove it.")
            for corpus in filled:
                self.model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
            logger.info("Distilling from the teacher's logits for: %s", ", ".join(names))
            return FromLogits(config, self.forward, names), filled
        why = f", since {obstacle}" if obstacle else ""
        if config.temperature != 1:
            raise UserError(
                f"objective.temperature acts on logits, but the teacher's transcripts are used{why}. Remove it."
            )
        logger.info("Distilling from the teacher's transcripts%s", why)
        return FromTranscripts(config), [self.labeller.label(corpus, transcribed_too=True) for corpus in given]
