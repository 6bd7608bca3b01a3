"""Builds a run's tokenizer and model, afresh or from a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.init_from import find_source, initialise, report
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix, matching
from asr_train.core.run_files import CHECKPOINTS
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus
from asr_train.data.targets import learn_tokenizer
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import create_model, model_class
from asr_train.models.folder import METADATA, ModelMetadata, read_metadata
from asr_train.models.restoring import Places, first_that_works, restore
from asr_train.models.weights import read_safetensors
from asr_train.run.config import RunConfig
from asr_train.text.loading import load_tokenizer
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer, TokenizerConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")


def fresh_model(
    config: RunConfig, tokenizer: Tokenizer, origin: Origin | None = None
) -> tuple[Recogniser, ModelMetadata]:
    """`origin` has the sources that a resumed run started from."""
    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = _with_frozen_parts(config, create_model(config.model, tokenizer, origin or Origin()))
    metadata = ModelMetadata(asdict(config.model), config.text)
    return model, initialise(model, metadata, config.init_from, config.checkpoint.excludes)


def resumed_model(config: RunConfig, checkpoint: Path) -> tuple[Recogniser, ModelMetadata]:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    folder = checkpoint / layout.MODEL
    stored = read_metadata(folder)
    metadata = replace(stored, model=asdict(config.model))
    names = {key: metadata.model[key] for key in config.model.source_keys if key != "revision"}
    named = [name for key, name in names.items() if name != stored.model.get(key)] if stored.left_in_sources else []
    possible = [*names.values(), config.init_from.path]
    places = Places(
        named,
        [str(Path(each).absolute()) for each in possible if each and Path(each).exists()],
        " or ".join([*(f"model.{key}=PATH" for key in names), "init_from.path=PATH"]),
    )
    model, metadata = restore(folder, metadata, trust_code=True, places=places)  # the class is the config's own
    _require_tokenizer(config, model.tokenizer, folder)
    if metadata.left_out:
        report("Left out of checkpoints, and restored from their source", metadata.left_out)
    return _with_frozen_parts(config, model), metadata


def movable_sources(config: RunConfig, checkpoint: Path) -> list[str]:
    """The settings that a resumed run may change, because hashes check the new place or the old one is gone."""
    stored = read_metadata(checkpoint / layout.MODEL)
    is_gone = any(Path(source).is_absolute() and not Path(source).exists() for source in stored.sources.values())
    keys = config.model.source_keys
    has_moved = any(getattr(config.model, key) != stored.model.get(key) for key in keys if key != "revision")
    return [f"model.{key}" for key in keys] if has_moved and (stored.left_in_sources or is_gone) else []


def as_started(
    config: RunConfig, resumed: Recogniser, metadata: ModelMetadata, use: Callable[[Recogniser, str], T]
) -> T:
    """Builds a resumed run's model as it was before the first step, from each place that its start may be in."""

    def attempt(path: str | None) -> T:
        moved = replace(config, init_from=replace(config.init_from, path=path))
        origin = Origin(metadata.sources if metadata.left_in_sources else {}, revisions=metadata.revisions)
        return use(fresh_model(moved, resumed.tokenizer, origin)[0], path or "the pretrained model")

    return first_that_works(attempt, layout.earlier_places(config.init_from.path) if config.init_from.path else [None])


def fresh_tokenizer(config: RunConfig, train: list[Corpus], cache: Path) -> Tokenizer:
    if own := model_class(config.model.family).own_tokenizer(config.model):
        if config.tokenizer != TokenizerConfig():
            raise UserError("This pretrained model brings its own tokenizer. Remove the tokenizer.* settings.")
        return own
    if inherited := _source_of_vocabulary(config):
        tokenizer = load_tokenizer(inherited)
        _require_tokenizer(config, tokenizer, inherited)
        logger.info("The tokenizer is that of %s.", inherited)
        return tokenizer
    parts = [(corpus.index, corpus.chosen) for corpus in train]
    return _named_tokenizer(config) or learn_tokenizer(config.tokenizer, config.text, parts, cache)


def _named_tokenizer(config: RunConfig) -> Tokenizer | None:
    if not config.tokenizer.path:
        return None
    path = Path(config.tokenizer.path)
    is_run = (path / CHECKPOINTS).is_dir() or (path / layout.META).is_file()
    return load_tokenizer(layout.find_model_folder(str(path)) if is_run else path)


def _require_tokenizer(config: RunConfig, tokenizer: Tokenizer, folder: Path) -> None:
    named, kind, is_characters = (
        _named_tokenizer(config),
        config.tokenizer.kind,
        isinstance(tokenizer, CharacterTokenizer),
    )
    if (named and named.fingerprint != tokenizer.fingerprint) or (kind and (kind == "char") != is_characters):
        head = ",".join(model_class(config.model.family).vocabulary_weights)
        raise UserError(
            f"The weights in {folder} belong to another tokenizer than the one that tokenizer.* asks for. Remove "
            f"those settings, or start a new run with a new output layer: init_from.excludes=[{head}]."
        )


def _source_of_vocabulary(config: RunConfig) -> Path | None:
    """The model that a run starts from decides the tokenizer, unless its output layers are excluded."""
    if not config.init_from.path or not ((source := find_source(config.init_from.path)) / METADATA).exists():
        return None
    head = model_class(config.model.family).vocabulary_weights
    loaded = [
        name
        for name in (*read_safetensors(source), *read_metadata(source).left_out)
        if not has_prefix(name, config.init_from.excludes)
    ]
    return source if not head or any(has_prefix(name, head) for name in loaded) else None


def _with_frozen_parts(config: RunConfig, model: Recogniser) -> Recogniser:
    weights = model.train().weights(aliases=True)
    for name in matching(weights, config.model.freeze, "model.freeze"):
        weights[name].requires_grad_(False)
    return model
