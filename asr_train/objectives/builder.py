"""How an objective sets itself up, with its teacher or reference and its needs of the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_train.checkpoint.layout import find_model
from asr_train.core.errors import UntrustedCode, UserError
from asr_train.core.user_code import import_named
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.decoding.config import DecodingConfig
from asr_train.engine.base import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.models.folder import ModelMetadata
from asr_train.models.loading import open_model
from asr_train.models.sources import locate
from asr_train.objectives.config import ObjectiveConfig
from asr_train.objectives.contract import Objective
from asr_train.text.normalise import Normaliser


@dataclass(frozen=True)
class RunContext:
    """What an objective may know of its run."""

    folder: Path
    setup: EngineSetup
    ranks: Ranks
    data: DataConfig
    text: Normaliser
    decoding: DecodingConfig
    language: str | None  # the trained model's, if it has one
    loads_weights: bool  # whether init_from.path is set
    revisions: dict[str, str]  # the Hub commits that a resumed run has recorded


class ObjectiveBuilder(ABC):
    """The run calls `label`, makes its tokenizer and model, calls `corpora_for`, filters the data and calls `build`."""

    def __init__(self, config: Any, run: RunContext) -> None:
        self.config, self.run = config, run
        self.fingerprint: dict[str, Any] = {}  # of what it read from elsewhere, which must be the same on resume
        self.revisions: dict[str, str] = {}  # by name: the commit of each model that it took from the Hub

    def label(self, corpora: list[Corpus]) -> list[Corpus]:
        """The training data with the transcripts that the tokenizer is learnt from."""
        return corpora

    def corpora_for(self, model: Recogniser, labelled: list[Corpus]) -> list[Corpus]:
        """The data to train this model on."""
        return labelled

    @abstractmethod
    def build(self, model: Recogniser, start: Callable[[], Recogniser], corpora: list[Corpus]) -> Objective:
        """`start` gives the model as it was before the first step."""

    def open_other_model(self, name: str, key: str, language: str | None) -> tuple[Recogniser, ModelMetadata, Path]:
        """The model that the setting `key` names, and its folder. `language` serves a model that has none."""
        try:
            source = locate(find_model(name), recorded=self.run.revisions.get(name))
            model, metadata = open_model(source.pinned, self.config.trust_code, language=language)
        except UntrustedCode as error:
            raise UntrustedCode(f"{key}={error.source}", error.code, "set objective.trust_code=true") from error
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
        self.revisions |= {name: source.commit} if source.commit else {}
        return model, metadata, Path(source.name)


def objective_builder(config: ObjectiveConfig, run: RunContext) -> ObjectiveBuilder:
    return import_named(config.builder, "objective.name")(config, run)
