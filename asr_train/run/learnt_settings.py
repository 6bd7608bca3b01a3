"""The settings of a model that a new run fills in from its data, and that a resumed run takes from its checkpoint."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from asr_train.checkpoint import layout
from asr_train.checkpoint.init_from import find_source
from asr_train.config.schema import RunConfig
from asr_train.data.corpus import Corpus
from asr_train.data.formats.commonvoice import locale_in_name
from asr_train.data.targets import TextEncoder
from asr_train.models.contract import Recogniser
from asr_train.models.families import model_class
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata

logger = logging.getLogger(__name__)


def as_learnt_before(config: RunConfig, checkpoint: Path) -> RunConfig:
    stored = read_metadata(checkpoint / layout.MODEL).model
    learnt = {key: stored[key] for key in config.model.learnt_keys if key in stored}
    return replace(config, model=replace(config.model, **learnt))


def with_language_of_clips(config: RunConfig, corpora: list[Corpus]) -> RunConfig:
    """Gives a model that needs a language the one in the names of the clips that have none, if they agree."""
    indices = [corpus.index for corpus in corpora if None in corpus.index.meta["languages"]]
    if not indices or getattr(config.model, "language", "") is not None:
        return config
    locales = (locale_in_name(row) for index in indices for row in index if not row.language)
    language = next(locales, None)
    if not (language and model_class(config.model.family).needs_language(config.model)):
        return config
    if any(other != language for other in locales):
        return config
    logger.info("model.language is %s, as the clips' names say.", language)
    return replace(config, model=replace(config.model, language=language))


def learn_from_targets(
    config: RunConfig, model: Recogniser, metadata: ModelMetadata, train: list[Corpus], text_encoder: TextEncoder
) -> ModelMetadata:
    source = find_source(config.init_from.path) if config.init_from.path else None
    start = read_metadata(source).model if source and (source / METADATA).is_file() else {}
    model.learn_settings(lambda: set().union(*(text_encoder.used_tokens(each.index) for each in train)), start)
    learnt = {key: value for key, value in asdict(model.config).items() if key in config.model.learnt_keys}
    return replace(metadata, model=metadata.model | learnt)
