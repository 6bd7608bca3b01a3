"""Builds a run's model, afresh or from a checkpoint."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.init_from import initialise, report
from asr_train.config.schema import RunConfig
from asr_train.core.prefixes import matching
from asr_train.core.seeds import derive_seed
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import create_model
from asr_train.models.store.metadata import ModelMetadata, read_metadata
from asr_train.models.store.restoring import Places, first_that_works, restore
from asr_train.run.prepare_tokenizer import require_tokenizer
from asr_train.text.tokenizers import Tokenizer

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
    require_tokenizer(config, model.tokenizer, folder)
    if metadata.left_out:
        report("Left out of checkpoints, and restored from their source", metadata.left_out)
    return _with_frozen_parts(config, model), metadata


def movable_sources(config: RunConfig, checkpoint: Path) -> list[str]:
    """The settings that a resumed run may change, because hashes check the new place or the old one is gone."""
    stored = read_metadata(checkpoint / layout.MODEL)
    is_gone = any(Path(source).is_absolute() and not Path(source).exists() for source in stored.sources.values())
    keys = config.model.source_keys
    has_moved = any(getattr(config.model, key) != stored.model.get(key) for key in keys if key != "revision")
    if has_moved and (stored.left_in_sources or is_gone):
        return [f"model.{key}" for key in keys]
    return []


def as_started(
    config: RunConfig, resumed: Recogniser, metadata: ModelMetadata, use: Callable[[Recogniser, str], T]
) -> T:
    """Builds a resumed run's model as it was before the first step, from each place that its start may be in."""

    def attempt(path: str | None) -> T:
        moved = replace(config, init_from=replace(config.init_from, path=path))
        origin = Origin(metadata.sources if metadata.left_in_sources else {}, revisions=metadata.revisions)
        return use(fresh_model(moved, resumed.tokenizer, origin)[0], path or "the pretrained model")

    return first_that_works(attempt, layout.earlier_places(config.init_from.path) if config.init_from.path else [None])


def _with_frozen_parts(config: RunConfig, model: Recogniser) -> Recogniser:
    weights = model.train().weights(aliases=True)
    for name in matching(weights, config.model.freeze, "model.freeze"):
        weights[name].requires_grad_(False)
    return model
