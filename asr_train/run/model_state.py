"""The state of a new run's model, which the run finds in its data."""

import logging
from dataclasses import replace
from typing import Any

from asr_train.checkpoint.init_from import find_source
from asr_train.config.schema import RunConfig
from asr_train.data.corpus import Corpus
from asr_train.data.formats.clip_tables import locale_in_name
from asr_train.data.targets import TextEncoder
from asr_train.models.contract import Recogniser
from asr_train.models.families import find_family
from asr_train.models.language import model_language
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata

logger = logging.getLogger(__name__)


def starting_state(config: RunConfig, corpora: list[Corpus]) -> dict[str, Any]:
    """The state that a new run's model is built with.

    A model that needs a language gets the one in the names of the clips that have none, if they agree.
    """
    if model_language(config.model, {}):
        return {}
    indices = [corpus.index for corpus in corpora if None in corpus.index.meta["languages"]]
    locales = (locale_in_name(row) for index in indices for row in index if not row.language)
    language = next(locales, None)
    if not (language and find_family(config.model.family).needs_language(config.model)):
        return {}
    if any(other != language for other in locales):
        return {}
    logger.info("The model's language is %s, as the clips' names say.", language)
    return {"language": language}


def learn_from_targets(
    config: RunConfig, model: Recogniser, metadata: ModelMetadata, train: list[Corpus], text_encoder: TextEncoder
) -> ModelMetadata:
    """Lets a new run's model complete its state, and returns the metadata with that state."""

    def target_tokens() -> set[int | None]:
        tokens: set[int | None] = set()
        for corpus in train:
            tokens |= text_encoder.used_tokens(corpus.index)
        return tokens

    model.learn_state(target_tokens, _state_of_source(config))
    return replace(metadata, state=model.stored_state())


def _state_of_source(config: RunConfig) -> dict[str, Any]:
    if not config.init_from.path:
        return {}
    source = find_source(config.init_from.path)
    if not (source / METADATA).is_file():
        return {}
    return read_metadata(source).state
