"""Starting from other weights, and leaving out of checkpoints those that can be loaded from there again."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from asr_train.checkpoint.config import InitConfig
from asr_train.checkpoint.layout import find_source
from asr_train.core.errors import UserError, counted, some
from asr_train.core.prefixes import has_prefix, matching
from asr_train.core.schema import flatten
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import assign, value_of
from asr_train.models.store.loading import read_weights
from asr_train.models.store.metadata import METADATA, Excluded, ModelMetadata, read_metadata
from asr_train.models.store.weights import LazyTensors, rename_weights, tensor_hash
from asr_train.models.vocabulary import VocabularyChange
from asr_train.text.loading import load_tokenizer
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


def initialise(
    model: Recogniser, metadata: ModelMetadata, config: InitConfig, saving_excludes: Collection[str]
) -> ModelMetadata:
    """Loads `init_from`, and adds to the metadata the record of the weights that checkpoints will leave out."""
    weights = model.weights()
    left_out = sorted({*matching(weights, saving_excludes, "checkpoint.excludes"), *model.default_excludes()})
    pretrained = {name: tensor_hash(value_of(weights[name])) for name in left_out if name in model.pretrained}
    source = None
    stored = LazyTensors({})
    loaded: set[str] = set()
    if config.path:
        source = find_source(config.path)
        stored = rename_weights(read_weights(source), config.rename)
        if model.vocabulary_weights and (source / METADATA).is_file():
            stored = _for_tokenizer_of(model, stored, load_tokenizer(source))
        loaded = _load(model, stored, config.excludes, source, metadata.model)
    trained = [name for name in left_out if weights[name].requires_grad]
    if trained:
        raise UserError(
            f"checkpoint.excludes names weights that are trained, and a resume would lose them: {some(trained)}. "
            "Add them to model.freeze, or do not exclude them."
        )
    for name in loaded.intersection(pretrained):
        if tensor_hash(value_of(weights[name])) != pretrained[name]:
            del pretrained[name]
    unsourced = [name for name in left_out if name not in loaded and name not in pretrained]
    if unsourced:
        raise UserError(
            f"checkpoint.excludes names weights that could not be had again: {some(unsourced)}. "
            "Load them with init_from.path, or do not exclude them."
        )
    if left_out:
        report("Left out of checkpoints", left_out)
    hashes = {name: tensor_hash(stored[name]) for name in left_out if name not in pretrained}
    excluded = None
    if hashes:
        excluded = Excluded(str(source), hashes, config.rename)
    return replace(metadata, excluded=excluded, sources=model.sources, left_in_sources=pretrained)


def _for_tokenizer_of(model: Recogniser, stored: LazyTensors, old: Tokenizer) -> LazyTensors:
    """The stored weights, with the rows of the output layers where the model's own tokenizer needs them."""
    new = model.tokenizer
    weights = model.weights(aliases=True)
    if old.pieces() == new.pieces():
        return stored

    def fetch(name: str) -> Tensor:
        weight = stored[name]
        has_a_row_a_token = weight.ndim and 0 <= len(weight) - len(old) == len(weights[name]) - len(new)
        if has_a_row_a_token:
            return VocabularyChange(old, new).apply(weight)
        return weight

    names = (name for name in stored if name in weights and has_prefix(name, model.vocabulary_weights))
    return LazyTensors(stored.fetchers | {name: partial(fetch, name) for name in names})


def _load(
    model: Recogniser, stored: Mapping[str, Tensor], excludes: Collection[str], source: Path, settings: dict[str, Any]
) -> set[str]:
    """Assigns the stored weights and returns their names. Whatever does not fit must be excluded."""
    weights = model.weights()
    with_aliases = model.weights(aliases=True)
    excluded = set(matching({*with_aliases, *stored}, excludes, "init_from.excludes"))
    loaded = set()
    other_shape = []
    for name in stored:
        if name not in with_aliases or name in excluded:
            continue
        value = stored[name]
        weight = with_aliases[name]
        if value.shape == weight.shape:
            assign(weight, partial(stored.__getitem__, name))
            loaded.add(name)
        else:
            other_shape.append(f"{name} ({list(value.shape)} there, {list(weight.shape)} here)")
    accounted = {id(with_aliases[name]) for name in with_aliases if name in stored or name in excluded}
    accounted |= {id(weight) for name, weight in weights.items() if ".lora_" in name}  # new adapters change nothing
    faults = {
        "missing from the source": [name for name, weight in weights.items() if id(weight) not in accounted],
        "not in the model": [name for name in stored if name not in with_aliases and name not in excluded],
        "of another shape": other_shape,
    }
    for what, names in {"loaded": sorted(loaded), "excluded": sorted(excluded), **faults}.items():
        if names:
            report(f"init_from, {what}", names)
    found = [f"{len(names)} {what} ({some(names, 3)})" for what, names in faults.items() if names]
    if found:
        raise UserError(
            f"init_from.path={source} does not fit the model. Weights: {'; '.join(found)}. "
            f"Choose the same model settings{_settings_of(source, settings)}, or list their prefixes in "
            "init_from.excludes."
        )
    return loaded


def _settings_of(source: Path, own: dict[str, Any]) -> str:
    """The settings in which a source of ours differs, as arguments within brackets. Empty if there are none."""
    if not (source / METADATA).is_file():
        return ""
    ours = flatten(own)
    arguments = []
    for key, value in flatten(read_metadata(source).model).items():
        if ours.get(key) != value:
            arguments.append(f"model.{key}={json.dumps(value, separators=(',', ':'))}")
    if arguments:
        return f" (it has {' '.join(arguments)})"
    return ""


def report(what: str, names: list[str]) -> None:
    """Logs a summary for the screen, and every name for train.log."""
    logger.info("%s: %s (%s)", what, counted(len(names), "weight"), some(names, 3))
    logger.debug("%s: %s", what, ", ".join(names))
