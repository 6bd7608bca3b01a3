"""Copies a model into a new model folder, with other decoding settings."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_train.models.deferred import deferring
from asr_train.models.store.card import write_card
from asr_train.models.store.finished import write_weights
from asr_train.models.store.folder import read_verified, write_description
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import METADATA
from asr_train.models.store.weights import weight_values


def copy_model(
    name: Path, folder: Path, decoding: dict[str, Any], trust_code: bool, moved: list[str]
) -> dict[str, Any]:
    """Returns the settings as they are stored. Their language model, if any, becomes a file of the folder."""
    with deferring():
        model, metadata = open_model(str(name), trust_code, moved=moved)
    stored = dict(decoding)
    if decoding["lm"]:
        lm = Path(decoding["lm"])
        stored["lm"] = f"lm{lm.suffix}"
        if lm.parent != folder:
            shutil.copyfile(lm, folder / stored["lm"])
    for unused in folder.glob("lm.*"):
        if unused.name != stored["lm"]:
            unused.unlink()
    unscored = {key: value for key, value in metadata.training.items() if key != "scores"}
    metadata = replace(metadata, decoding=stored, training=unscored, sources=model.sources, revisions=model.revisions)
    write_description(folder, model, metadata)
    weights = read_verified(name) if (name / METADATA).is_file() else weight_values(model)
    write_weights(folder, metadata, weights, weights)
    write_card(folder, metadata)
    return stored
