"""How an objective sets itself up, with its teacher or reference and its needs of the data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.checkpoint.layout import find_model
from asr_train.checkpoint.start import StartingPoint
from asr_train.core.errors import UntrustedCode, UserError
from asr_train.core.user_code import import_named
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.index.measured import Measurements
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.inference.config import DecodingConfig
from asr_train.models.contract import Recogniser
from asr_train.models.hub import locate
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata
from asr_train.models.store.weights import weight_values, weights_hash
from asr_train.objectives.config import ObjectiveConfig
from asr_train.objectives.contract import Objective
from asr_train.storage.retries import RetryPolicy
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import Tokenizer


class OtherModel(NamedTuple):
    """A teacher or a reference."""

    model: Recogniser
    metadata: ModelMetadata
    folder: Path
    weights: str  # their hash
    commit: str | None


def open_other_model(
    name: str, key: str, language: str | None, trust_code: bool, recorded_commit: str | None = None
) -> OtherModel:
    """Opens the model that the setting `key` names. `language` serves a model that has none."""
    try:
        source = locate(find_model(name), recorded=recorded_commit)
        model, metadata = open_model(source.pinned, trust_code, language=language)
    except UntrustedCode as error:
        remedy = f"set {key.partition('.')[0]}.trust_code=true"
        raise UntrustedCode(f"{key}={error.source}", error.code, remedy) from error
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    return OtherModel(model, metadata, Path(source.name), weights_hash(weight_values(model)), source.commit)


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
    measured: Measurements
    retry_policy: RetryPolicy
    # A resumed run has the rest from its checkpoint.
    resumed_from: Path | None = None  # the folder of the run that the checkpoint lies in
    revisions: dict[str, str] = field(default_factory=dict)  # the Hub commits
    fingerprint: dict[str, Any] = field(default_factory=dict)


class ObjectiveBuilder(ABC):
    """Sets up one objective.

    The run calls `label`, makes its tokenizer and model, calls `corpora_for`, filters the data and calls `build`.
    """

    def __init__(self, config: Any, run: RunContext) -> None:
        self.config = config
        self.run = run
        self.fingerprint: dict[str, Any] = {}  # of what it read from elsewhere, which must be the same on resume
        self.revisions: dict[str, str] = {}  # by name: the commit of each model that it took from the Hub

    def label(self, corpora: list[Corpus]) -> list[Corpus]:
        """The training data with the transcripts that the tokenizer is learnt from."""
        return corpora

    def needs_unchanged(self, tokenizer: Tokenizer) -> bool:
        """Whether the starting model's vocabulary must not grow, because another model scores the same tokens."""
        return False

    def corpora_for(self, model: Recogniser, labelled: list[Corpus]) -> list[Corpus]:
        """The data to train this model on."""
        return labelled

    @abstractmethod
    def build(self, model: Recogniser, start: StartingPoint, corpora: list[Corpus]) -> Objective: ...

    def open_other_model(self, name: str, key: str, language: str | None) -> OtherModel:
        """Opens the model that the setting `key` names, and records its hash, which a resumed run checks."""
        other = open_other_model(name, key, language, self.config.trust_code, self.run.revisions.get(name))
        weights = other.weights
        if self.recorded_hash(key) not in (None, weights):
            raise UserError(
                f"The weights of {key} changed: those in {name} are not the ones that the run began with. "
                f"Put them back, or name their new place with {key}=PATH. "
                "A run that has trained on keeps its former final/ as final.earlier."
            )
        self.fingerprint[key] = {"weights": weights}
        if other.commit:
            self.revisions[name] = other.commit
        return other

    def recorded_hash(self, key: str) -> str | None:
        """The hash that a resumed run's checkpoint has for the weights of the model under `key`."""
        return self.run.fingerprint.get(key, {}).get("weights")


def objective_builder(config: ObjectiveConfig, run: RunContext) -> ObjectiveBuilder:
    return import_named(config.builder, "objective.name")(config, run)
