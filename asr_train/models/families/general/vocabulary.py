"""Gives a transformers model another vocabulary, without knowing its layers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.models import hub
from asr_train.models.deferred import value_of


def size_of(config: Any) -> int:
    """0 for an encoder without a head."""
    return config.get_text_config(decoder=True).vocab_size or 0


def set_size(config: Any, size: int) -> None:
    before = size_of(config)
    for each in hub.with_sub_configs(config):
        if (getattr(each, "vocab_size", -1) or 0) == before:
            each.vocab_size = size


def axes(auto_class: Any, config: Any) -> dict[str, int]:
    """The weights whose shape depends on the vocabulary, each with the axis that does. Tied ones have all names."""
    shapes = []
    for more in (1, 2):
        set_size(larger := copy.deepcopy(config), size_of(config) + more)
        with torch.random.fork_rng(devices=()), torch.device("meta"):
            empty = getattr(hub.transformers(), auto_class).from_config(larger, trust_remote_code=False)
        shapes.append({name: weight.shape for name, weight in empty.named_parameters(remove_duplicate=False)})
    return {
        name: axis
        for name, shape in shapes[0].items()
        for axis, size in enumerate(shape)
        if size != shapes[1][name][axis]
    }


def carry(network: nn.Module, weights: Mapping[str, int], new_rows: Callable[[Tensor], Tensor]) -> None:
    """Replaces each of these weights by `new_rows` of it, along its axis. Tied ones stay tied."""
    made: dict[Tensor, nn.Parameter] = {}
    for name, axis in weights.items():
        old = network.get_parameter(name)
        if old not in made:
            made[old] = nn.Parameter(new_rows(value_of(old).movedim(axis, 0)).movedim(0, axis).contiguous())
        set_weight(network, name, made[old])


def set_weight(network: nn.Module, name: str, weight: nn.Parameter) -> None:
    parent, _, key = name.rpartition(".")
    setattr(network.get_submodule(parent), key, weight)
