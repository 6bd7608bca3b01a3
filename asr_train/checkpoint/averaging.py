"""Averages the weights of checkpoints into a model folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from asr_train.checkpoint import layout
from asr_train.checkpoint.retention import Scores, ranked
from asr_train.core.errors import UserError
from asr_train.models.store.card import write_card
from asr_train.models.store.metadata import ModelMetadata, write_metadata
from asr_train.models.store.weights import LazyTensors, read_safetensors, stream_safetensors
from asr_train.storage.run_files import saved_steps
from asr_train.storage.writing import new_folder

logger = logging.getLogger(__name__)


def best_whole_steps(run: Path, scores: Scores, count: int) -> list[int]:
    """Up to `count` of the best; the newest alone if none has a score."""
    steps = saved_steps(run)
    chosen = []
    for step in ranked(steps, scores):
        fault = layout.damage(layout.checkpoint_path(run, step), layout.MODEL)
        if fault:
            logger.warning("%s is damaged and is not averaged: %s.", layout.checkpoint_path(run, step), fault)
        else:
            chosen.append(step)
        if len(chosen) == count:
            break
    if not chosen and (fault := layout.damage(newest := layout.checkpoint_path(run, steps[-1]), layout.MODEL)):
        raise UserError(f"{newest} is damaged: {fault}. The same command goes on from an earlier checkpoint.")
    return sorted(chosen) or steps[-1:]


def mean(stored: Sequence[Mapping[str, Tensor]], name: str, part: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
    """Of a weight, or of a `part` of it. Integer and boolean buffers are taken from the last."""
    *older, newest = stored
    weight = part(newest[name])
    if not (weight.is_floating_point() and older):
        return weight
    total = weight.to(torch.float64, copy=True)
    for each in older:
        total += part(each[name])
    return total.div_(len(stored)).to(weight.dtype)


def stored_weights(run: Path, steps: Sequence[int]) -> list[LazyTensors]:
    """The oldest checkpoint's first."""
    return [read_safetensors(layout.checkpoint_path(run, step) / layout.MODEL) for step in sorted(steps)]


def average(run: Path, steps: Sequence[int], metadata: ModelMetadata, out: Path) -> None:
    """One tensor at a time."""
    stored = stored_weights(run, steps)
    metadata = replace(metadata, averaged_steps=sorted(steps))
    with new_folder(out) as folder:
        layout.copy_description(layout.checkpoint_path(run, max(steps)) / layout.MODEL, folder)
        write_metadata(folder, metadata)
        write_card(folder, metadata)
        stream_safetensors(folder / "model.safetensors", stored[-1], partial(mean, stored))
