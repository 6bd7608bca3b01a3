"""Chooses among the splits of a folder that holds several."""

import logging
from collections.abc import Mapping
from typing import TypeVar

from asr_train.core.errors import UserError, some, suggest
from asr_train.data.manifests.source import Source

T = TypeVar("T")

_NAMES_BY_USE = {"train": ("train", "training"), "valid": ("validation", "valid", "dev", "val"), "test": ("test",)}


def chosen_split(source: Source, splits: Mapping[str, T]) -> T:
    """The one that is named, or the only one, or the one whose name says that it is for this use."""
    named, use = source.options.split, source.options.use
    source.trail.used_options.add("split")
    if named:
        if named not in splits:
            raise UserError(f"{source.path} has no split '{named}'. {suggest(named, splits)}")
        return splits[named]
    if len(splits) == 1:
        return next(iter(splits.values()))
    fitting = [name for name in splits if use and name.lower() in _NAMES_BY_USE[use]]
    if len(fitting) != 1:
        raise UserError(
            f"{source.path} has the splits {some(sorted(splits), 30)}. Name one, with {{path:FOLDER,split:NAME}} in "
            "training or with --split, or give the path of its own files."
        )
    source.trail.chose_by_use = True
    source.note(f"Of {source.path}, the split '{fitting[0]}' is read.", logging.INFO)
    return splits[fitting[0]]
