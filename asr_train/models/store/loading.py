"""Opens a model for use: one of our model folders, or a Hugging Face model as it is."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import family_for, find_family, model_config
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata
from asr_train.models.store.restoring import restore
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
    if "language" in changes and not model.takes_language:
        raise _takes_no_language(name)
    return model.eval(), metadata


def _from_folder(
    folder: Path, trust_code: bool, changes: dict[str, Any], language: str | None, moved: Sequence[str]
) -> tuple[Recogniser, ModelMetadata]:
    metadata = read_metadata(folder)
    if "language" in changes and "language" not in metadata.model:
        raise _takes_no_language(str(folder))
    settings = dict(metadata.model)
    if "language" in settings and not metadata.language:
        settings["language"] = language
    return restore(folder, replace(metadata, model=settings | changes), trust_code, moved)


def _from_hub(name: str, changes: dict[str, Any], language: str | None) -> tuple[Recogniser, ModelMetadata]:
    family_name = family_for(hub.read_config(hub.locate(name)))
    family = find_family(family_name)
    settings = {"family": family_name, "pretrained": name} | family.published_settings()
    if any(each.name == "language" for each in fields(family.config_class)):
        settings["language"] = language
    elif "language" in changes:
        raise _takes_no_language(name)
    config = model_config(settings | changes)
    tokenizer = family.own_tokenizer(config) or CharacterTokenizer(" ")
    model = family.create(config, tokenizer, Origin())
    return model, ModelMetadata(asdict(config), state=model.stored_state())


def _takes_no_language(name: str) -> UserError:
    return UserError(f"{name} takes no language. Leave that option out.")
