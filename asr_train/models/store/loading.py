"""Opens a model with all of its weights: one of our model folders, or a Hugging Face model as it is.

Weights that a folder leaves out come from their sources, checked by hash. A source is where the model recorded it, or
where the user says that it is now.
"""

import logging
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from asr_train.core.errors import UntrustedCode, UserError, counted, some
from asr_train.models import hub, locating
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import model_config
from asr_train.models.families.creating import family_for, find_family
from asr_train.models.store.folder import build_model, load_weights, read_verified
from asr_train.models.store.metadata import METADATA, Excluded, ModelMetadata, read_metadata
from asr_train.models.store.weights import checked_by_hash, rename_weights, weight_values
from asr_train.storage.local_paths import is_label
from asr_train.storage.run_files import FINAL
from asr_train.text.tokenizers import CharacterTokenizer


def open_model(
    name: str,
    trust_code: bool = False,
    changes: dict[str, Any] | None = None,
    language: str | None = None,
    moved: Sequence[str] = (),
) -> tuple[Recogniser, ModelMetadata]:
    """Opens a folder of ours or a Hugging Face model, in evaluation mode.

    `changes` replaces some of its settings. `language` is for a model that takes one and has none.
    `moved` has the new places of sources that it takes weights from.
    """
    changes = changes or {}
    if (Path(name) / METADATA).is_file():
        model, metadata = _from_folder(Path(name), trust_code, changes, language, moved)
    elif moved:
        raise UserError(f"{name} holds all of its weights, so {moved[0]} is not needed. Leave it out.")
    else:
        model, metadata = _from_hub(name, changes, language)
    return model.eval(), metadata


def _from_folder(
    folder: Path, trust_code: bool, changes: dict[str, Any], language: str | None, moved: Sequence[str]
) -> tuple[Recogniser, ModelMetadata]:
    metadata = read_metadata(folder)
    settings = dict(metadata.model)
    if "language" in settings and not metadata.language:
        settings["language"] = language
    return restore(folder, replace(metadata, model=settings | changes), trust_code, moved)


def _from_hub(name: str, changes: dict[str, Any], language: str | None) -> tuple[Recogniser, ModelMetadata]:
    published = hub.read_config(locating.locate(name))
    family_name = family_for(published)
    family = find_family(family_name)
    settings = {"family": family_name, "pretrained": name} | family.published_settings()
    if any(each.name == "language" for each in fields(family.config_class)):
        settings["language"] = language
    config = model_config(settings | changes)
    tokenizer = family.own_tokenizer(config) or CharacterTokenizer(" ")
    model = family.create(config, tokenizer, Origin())
    decoding = {"speech_detector": getattr(published, "speech_detector", None)}  # false if it writes for other sounds
    return model, ModelMetadata(asdict(config), decoding=decoding, state=model.stored_state())


logger = logging.getLogger(__name__)

_WEIGHTS_FROM = "--weights-from PATH (in Python, weights_from=PATH)"


def restore(
    folder: Path, metadata: ModelMetadata, trust_code: bool, moved: Sequence[str] = (), remedy: str = _WEIGHTS_FROM
) -> tuple[Recogniser, ModelMetadata]:
    """Builds a folder's model with its weights. The metadata that it returns record the sources' present places.

    `moved` has the places of all of `recorded_sources`, or of those that are gone, in that order. `remedy` says how
    the user names one.
    """
    model, weights, metadata = _with_left_out(folder, metadata, trust_code, moved, remedy)
    if model is None:
        model = build_model(folder, metadata, trust_code)
    load_weights(model, weights, folder)
    return model, metadata


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """Reads a model folder's weights with those that it leaves out, or a file, or another folder of safetensors."""
    if not (path / METADATA).is_file():
        return read_verified(path)
    _, weights, _ = _with_left_out(path, read_metadata(path), False, (), "a symbolic link at the old one")
    return weights


def left_out_weights(folder: Path, metadata: ModelMetadata) -> Mapping[str, Tensor]:
    """Reads from their sources the weights that a folder is to leave out. It need not have any others yet."""
    _, weights, _ = _with_left_out(folder, metadata, False, (), _WEIGHTS_FROM)
    return weights


def recorded_sources(metadata: ModelMetadata) -> list[str]:
    """The places that a model takes weights from: its pretrained parts, and then its init_from.path."""
    sources: list[str] = []
    if metadata.left_in_sources:
        sources += metadata.sources.values()
    if metadata.excluded:
        sources.append(metadata.excluded.source)
    return sources


def is_gone(source: str) -> bool:
    """Whether a recorded source is a path that no longer exists, or the label of one that is not on record here."""
    return is_label(source) or (Path(source).is_absolute() and not Path(source).exists())


def _with_left_out(
    folder: Path, metadata: ModelMetadata, trust_code: bool, moved: Sequence[str], remedy: str
) -> tuple[Recogniser | None, Mapping[str, Tensor], ModelMetadata]:
    """Gathers all weights. The model is returned too if it had to be built to open its pretrained sources."""
    weights: list[Any] = [read_verified(folder)]
    recorded = recorded_sources(metadata)
    places = _present_places(folder, metadata, moved)
    if any(map(is_label, places)):
        raise UserError(
            f"{folder} leaves out {some(metadata.left_out, 2)}, which came from a local folder. A model does not say "
            f"where that was. Get the model that it was trained from, and name it with {remedy}."
        )
    model = None
    try:
        gone = [place for place in places if is_gone(place)]
        if gone:
            raise UserError(f"{gone[0]} is gone.")
        if metadata.excluded:
            excluded = replace(metadata.excluded, source=str(_model_in(Path(places[-1]).absolute())))
            metadata = replace(metadata, excluded=excluded)
            weights.append(_excluded_weights(excluded, folder))
        if metadata.left_in_sources:
            parts = dict(zip(metadata.sources, places, strict=False))
            model, metadata = _build_from_parts(folder, metadata, parts, trust_code)
            weights.append(checked_by_hash(weight_values(model), metadata.left_in_sources, " or ".join(parts.values())))
    except UntrustedCode:
        raise
    except UserError as error:
        raise UserError(
            f"{folder} leaves out {some(metadata.left_out, 2)}, which came from {' and '.join(recorded)}. {error} "
            f"Put the source back, or name its new place with {remedy}. "
            "A run that has trained on keeps its former final/ as final.earlier."
        ) from error
    for before, now in zip(recorded, places, strict=True):
        if before != now:
            logger.info("The weights that came from %s are in %s.", before, now)
    return model, ChainMap(*weights), metadata


def _described(metadata: ModelMetadata) -> list[str]:
    """The recorded sources for a message. One whose path is not known here is named by its part."""
    parts = {source: part for part, source in metadata.sources.items()}
    described = []
    for source in recorded_sources(metadata):
        if is_label(source):
            described.append(f"that of its {parts.get(source, 'init_from.path')}")
        else:
            described.append(source)
    return described


def _present_places(folder: Path, metadata: ModelMetadata, moved: Sequence[str]) -> list[str]:
    recorded = recorded_sources(metadata)
    if not moved:
        return recorded
    if len(moved) == len(recorded):
        return list(moved)
    sources = counted(len(recorded), "source")
    if len(moved) > len(recorded):
        raise UserError(f"{folder} takes weights from {sources}, so {moved[-1]} is not needed.")
    gone = [source for source in recorded if is_gone(source)]
    if len(moved) != len(gone):
        raise UserError(
            f"{folder} takes weights from {sources}: {', '.join(_described(metadata))}. "
            "Name a place for each, in that order."
        )
    new_places = dict(zip(gone, moved, strict=True))
    return [new_places.get(source, source) for source in recorded]


def _build_from_parts(
    folder: Path, metadata: ModelMetadata, parts: dict[str, str], trust_code: bool
) -> tuple[Recogniser, ModelMetadata]:
    """Builds the model from the pretrained parts in these places. A part that has moved has no recorded commit."""
    commits = {
        name: commit for name, commit in metadata.revisions.items() if parts.get(name) == metadata.sources.get(name)
    }
    model = build_model(folder, replace(metadata, sources=parts, revisions=commits), trust_code)
    return model, replace(metadata, sources=model.sources, revisions=commits | model.revisions)


def _model_in(path: Path) -> Path:
    """The model folder that a run folder or a checkpoint stands for."""
    for folder in (path / FINAL, path / "model"):
        if (folder / METADATA).is_file():
            return folder
    return path


def _excluded_weights(excluded: Excluded, folder: Path) -> Mapping[str, Tensor]:
    source = Path(excluded.source)
    if not source.exists() or source.resolve() == folder.resolve():
        raise UserError(f"{source} is gone.")
    return checked_by_hash(rename_weights(read_weights(source), excluded.rename), excluded.hashes, str(source))
