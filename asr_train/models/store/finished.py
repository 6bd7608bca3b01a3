"""The weights of a finished model. If it came from transformers, its folder is one that transformers opens too."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr_train.core.errors import UserError
from asr_train.models import hf
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.families import BUILT_IN
from asr_train.models.store.folder import build_model
from asr_train.models.store.loading import left_out_weights
from asr_train.models.store.metadata import ModelMetadata
from asr_train.models.store.privacy import clean_configs
from asr_train.models.store.stock_configs import save_configs
from asr_train.models.store.weights import LazyTensors, StockNames, stream_safetensors

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
_ONLY_OURS = "asr_train.safetensors"


def write_weights(
    folder: Path, metadata: ModelMetadata, weights: Mapping[str, Tensor], like: Mapping[str, Tensor]
) -> None:
    """Writes into a folder that has the model's description. `like` has the shapes, and is cheaper to read."""
    model = _model_for_transformers(folder, metadata)
    left_out = _left_out(folder, metadata) if model else None
    if model is None or left_out is None:
        stream_safetensors(folder / WEIGHTS, like, weights.__getitem__)
        return
    stock = model.transformers_export()
    assert stock
    prefix = next(f"{name}." for name, child in model.named_children() if child is stock.network)
    whole: Any = ChainMap(weights, left_out)  # type: ignore[arg-type]
    adapted = {f"{name}.weight": layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    deferred = model.weights()
    names = [name for name in deferred if name.startswith(prefix) and ".lora_" not in name]
    values = {name.removeprefix(prefix): partial(_merged, whole, name, adapted.get(name)) for name in names}
    shapes = LazyTensors({name.removeprefix(prefix): partial(_like, like, deferred, name) for name in names})
    shared = set(names).intersection(like).difference(adapted)
    hidden = [name.removeprefix(prefix) for name in names if name not in shared]
    stream_safetensors(folder / WEIGHTS, shapes, LazyTensors(dict(values)).__getitem__, StockNames(prefix, hidden))
    own = LazyTensors({name: partial(like.__getitem__, name) for name in like if name not in shared})
    if own:
        stream_safetensors(folder / _ONLY_OURS, own, weights.__getitem__)
    with hf.quietly():
        save_configs(stock, folder, metadata.decoding.get("speech_detector") is not False)
    clean_configs(folder)


def opens_in_transformers(model: Recogniser) -> bool:
    stock = model.transformers_export()
    return stock is not None and not stock.obstacle


def _model_for_transformers(folder: Path, metadata: ModelMetadata) -> Recogniser | None:
    """The folder's model without its weights, if transformers has a class for it."""
    if not metadata.sources or metadata.model["family"] not in BUILT_IN:
        return None
    with deferring(), torch.random.fork_rng(devices=()):
        model = build_model(folder, replace(metadata, left_in_sources={}))
    if not opens_in_transformers(model):
        return None
    return model


def _left_out(folder: Path, metadata: ModelMetadata) -> Mapping[str, Tensor] | None:
    try:
        with deferring(), torch.random.fork_rng(devices=()):
            return left_out_weights(folder, metadata)
    except UserError as error:
        logger.warning("transformers will not open this model, since its frozen weights are not at hand. %s", error)
        return None


def _like(like: Mapping[str, Tensor], deferred: Mapping[str, Tensor], name: str) -> Tensor:
    if name in like:
        return like[name]
    return deferred[name]


def _merged(weights: Mapping[str, Tensor], name: str, adapter: Any) -> Tensor:
    if adapter is None:
        return weights[name]
    first, second = (weights[f"{name.removesuffix('weight')}lora_{each}.default.weight"].float() for each in "AB")
    return weights[name].float() + adapter.scaling["default"] * second @ first
