"""How an objective sets itself up, with its teacher or reference and its needs of the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.checkpoint.layout import earlier_places, find_model
from asr_train.core.errors import UntrustedCode, UserError
from asr_train.core.user_code import import_named
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.index.measured import Measurements
from asr_train.data.retries import RetryPolicy
from asr_train.engine.base import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.inference.config import DecodingConfig
from asr_train.models.contract import Recogniser
from asr_train.models.sources import locate
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata
from asr_train.models.store.restoring import first_that_works
from asr_train.models.store.weights import weight_values, weights_hash
from asr_train.objectives.config import ObjectiveConfig
from asr_train.objectives.contract import Objective
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import Tokenizer

# Calls its argument with each model that may be the run's as it was before the first step, until that raises no
# UserError. The second argument says where the model is from.
Start = Callable[[Callable[[Recogniser, str], Any]], Any]


class OtherModel(NamedTuple):
    model: Recogniser
    metadata: ModelMetadata
    folder: Path
    weights: str  # their hash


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
    fingerprint: dict[str, Any]  # that a resumed run has recorded
    measured: Measurements
    retry_policy: RetryPolicy


class ObjectiveBuilder(ABC):
    """The run calls `label`, makes its tokenizer and model, calls `corpora_for`, filters the data and calls `build`."""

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
    def build(self, model: Recogniser, start: Start, corpora: list[Corpus]) -> Objective: ...

    def open_other_model(self, name: str, key: str, language: str | None) -> OtherModel:
        """The model that the setting `key` names. `language` serves a model that has none.

        A resumed run finds the one that it began with, even if that has been set aside.
        """

        def attempt(place: str) -> OtherModel:
            source = locate(find_model(place), recorded=self.run.revisions.get(name))
            model, metadata = open_model(source.pinned, self.config.trust_code, language=language)
            self.revisions |= {name: source.commit} if source.commit else {}
            return OtherModel(model, metadata, Path(source.name), self.require_recorded(key, model, place))

        try:
            return first_that_works(attempt, earlier_places(name) if self.run.fingerprint else [name])
        except UntrustedCode as error:
            raise UntrustedCode(f"{key}={error.source}", error.code, "set objective.trust_code=true") from error
        except UserError as error:
            raise UserError(f"{key}: {error}") from error

    def require_recorded(self, key: str, model: Recogniser, place: str) -> str:
        """Returns the hash of the model's weights, which must be that of a resumed run's `key`."""
        weights = weights_hash(weight_values(model))
        if weights != self.run.fingerprint.get(key, {}).get("weights", weights):
            raise UserError(
                f"the weights of {key} changed: those in {place} are not the ones that the run began with. "
                "Put them back, or name their new place."
            )
        return weights


def objective_builder(config: ObjectiveConfig, run: RunContext) -> ObjectiveBuilder:
    return import_named(config.builder, "objective.name")(config, run)
