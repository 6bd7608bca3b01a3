"""Opens a model for use: one of our model folders, or a Hugging Face model as it is."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import family_for, model_class, model_config
from asr_train.models.sources import locate
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata
from asr_train.models.store.restoring import Places, restore
from asr_train.text.tokenizers import CharacterTokenizer


def open_model(
    name: str,
    trust_code: bool = False,
    changes: dict[str, Any] | None = None,
    language: str | None = None,
    moved: Sequence[str] = (),
) -> tuple[Recogniser, ModelMetadata]:
    """`changes` replaces some of the model's settings. `language` is for a model that takes one and has none.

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
    unset = {"language": language} if metadata.model.get("language", "") is None else {}
    return restore(folder, replace(metadata, model=metadata.model | unset | changes), trust_code, Places(moved))


def _from_hub(name: str, changes: dict[str, Any], language: str | None) -> tuple[Recogniser, ModelMetadata]:
    family = family_for(hub.read_config(locate(name)))
    kind = model_class(family)
    if "language" in changes and "language" not in kind.published_settings(None):
        raise _takes_no_language(name)
    config = model_config({"family": family, "pretrained": name} | kind.published_settings(language) | changes)
    model = kind.create(config, kind.own_tokenizer(config) or CharacterTokenizer(" "), Origin())
    return model, ModelMetadata(asdict(model.config))


def _takes_no_language(name: str) -> UserError:
    return UserError(f"{name} takes no language. Leave that option out.")
