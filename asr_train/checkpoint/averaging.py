"""Weighted sums of a run's weights, such as the average of its best checkpoints, and model folders made from them."""

import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from asr_train.checkpoint import layout
from asr_train.core.errors import UserError
from asr_train.models.store.card import write_card
from asr_train.models.store.finished import write_weights
from asr_train.models.store.folder import remove_paths
from asr_train.models.store.metadata import ModelMetadata, write_metadata
from asr_train.models.store.weights import LazyTensors, read_safetensors
from asr_train.storage.run_files import saved_steps
from asr_train.storage.writing import new_folder

logger = logging.getLogger(__name__)


class WeightSource(NamedTuple):
    """The run's weights at one step. Those of the starting point are at step 0."""

    step: int
    read: Callable[[], Mapping[str, Tensor]]
    share: float = 1.0  # relative to the other sources' shares


class WeightedSum:
    """A set of weights that is computed from its sources, one tensor at a time."""

    def __init__(self, sources: Sequence[WeightSource]) -> None:
        self.sources = sorted(sources, key=lambda source: source.step)

    @staticmethod
    def average_of(run: Path, steps: Sequence[int]) -> "WeightedSum":
        return WeightedSum([checkpoint_source(run, step) for step in steps])

    @staticmethod
    def of_the_start(weights: Mapping[str, Tensor]) -> "WeightedSum":
        return WeightedSum([WeightSource(0, lambda: weights)])

    def mixed_with(self, start: "WeightedSum", share: float) -> "WeightedSum":
        """These weights, moved back towards the start by that share of the way."""
        (source,) = start.sources
        total = sum(each.share for each in self.sources)
        read = partial(_with_trained_first_factors, source.read(), self)
        return WeightedSum([*self.sources, WeightSource(0, read, total * share / (1 - share))])

    @property
    def start_share(self) -> float:
        return dict(self.shares).get(0, 0.0)

    @property
    def steps(self) -> list[int]:
        return [source.step for source in self.sources]

    @property
    def shares(self) -> tuple[tuple[int, float], ...]:
        """Each step with its share of the whole. Two sums of one run are equal if these are."""
        total = sum(source.share for source in self.sources)
        return tuple((source.step, source.share / total) for source in self.sources)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors[-1]

    def value(self, name: str, part: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """Computes a weight, or a `part` of it. Integer and boolean buffers are taken from the newest source."""
        *older, newest = self._tensors
        weight = part(newest[name])
        if not (weight.is_floating_point() and older):
            return weight
        total = weight.to(torch.float64, copy=True).mul_(self.sources[-1].share)
        for source, tensors in zip(self.sources, older, strict=False):
            total.add_(part(tensors[name]), alpha=source.share)
        return total.div_(sum(source.share for source in self.sources)).to(weight.dtype)

    @cached_property
    def _tensors(self) -> list[Mapping[str, Tensor]]:
        return [source.read() for source in self.sources]


def _with_trained_first_factors(start: Mapping[str, Tensor], trained: WeightedSum) -> Mapping[str, Tensor]:
    """The start, with the trained first factor of each adapter whose second factor is 0.

    Such an adapter has no effect either way. A mix then scales the product of the factors, as it does any other change.
    """
    factors = {}
    for name in start:
        if ".lora_A." in name and name in trained and not start[name.replace(".lora_A.", ".lora_B.")].any():
            factors[name] = partial(trained.value, name)
    return ChainMap(LazyTensors(factors), start)  # type: ignore[arg-type]


def checkpoint_source(run: Path, step: int, share: float = 1.0) -> WeightSource:
    return WeightSource(step, partial(read_safetensors, layout.checkpoint_path(run, step) / layout.MODEL), share)


def best_whole_steps(run: Path, scores: layout.Scores, count: int) -> list[int]:
    """The steps of up to `count` of the best undamaged checkpoints, or that of the newest if none has a score."""
    steps = saved_steps(run)
    chosen = []
    for step in layout.ranked(steps, scores):
        checkpoint = layout.checkpoint_path(run, step)
        fault = layout.damage(checkpoint, layout.MODEL)
        if fault:
            logger.warning("%s is damaged and is not averaged: %s.", checkpoint, fault)
        else:
            chosen.append(step)
        if len(chosen) == count:
            break
    if chosen:
        return sorted(chosen)
    newest = layout.checkpoint_path(run, steps[-1])
    fault = layout.damage(newest, layout.MODEL)
    if fault:
        raise UserError(f"{newest} is damaged: {fault}. The same command goes on from an earlier checkpoint.")
    return steps[-1:]


def write_model(run: Path, weights: WeightedSum, metadata: ModelMetadata, out: Path) -> None:
    """Writes a model folder. It has the description and the weights of a checkpoint."""
    step = weights.steps[-1] or saved_steps(run)[-1]  # step 0 has no checkpoint
    template = layout.checkpoint_path(run, step) / layout.MODEL
    metadata = replace(metadata, averaged_steps=weights.steps)
    with new_folder(out) as folder:
        layout.copy_description(template, folder)
        remove_paths(folder)
        write_metadata(folder, metadata)
        like = read_safetensors(template)
        write_weights(folder, metadata, LazyTensors({name: partial(weights.value, name) for name in like}), like)
        write_card(folder, metadata)


def average(run: Path, steps: Sequence[int], metadata: ModelMetadata, out: Path) -> None:
    """Writes the plain average of these checkpoints as a model folder."""
    write_model(run, WeightedSum.average_of(run, steps), metadata, out)
