"""Opens a model for use: one of our model folders, or a Hugging Face model as it is."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import hub_families, model_class, model_config
from asr_train.models.metadata import METADATA, ModelMetadata, read_metadata
from asr_train.models.restoring import Places, restore
from asr_train.models.sources import locate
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
    folder = Path(name)
    if not (folder / METADATA).is_file():
        if moved:
            raise UserError(f"{name} holds all of its weights, so {moved[0]} is not needed. Leave it out.")
        return _from_hub(name, changes or {}, language)
    metadata = read_metadata(folder)
    if changes and "language" in changes and "language" not in metadata.model:
        raise UserError(f"The model in {name} takes no language. Leave that option out.")
    unset = {"language": language} if metadata.model.get("language", "") is None else {}
    metadata = replace(metadata, model=metadata.model | unset | (changes or {}))
    model, metadata = restore(folder, metadata, trust_code, Places(moved))
    return model.eval(), metadata


def _from_hub(name: str, changes: dict[str, Any], language: str | None) -> tuple[Recogniser, ModelMetadata]:
    model_type, families = hub.read_config(locate(name)).model_type, hub_families()
    if model_type not in families:
        raise UserError(f"{name} is a {model_type} model. Supported as they are: {', '.join(families)}.")
    kind = model_class(families[model_type])
    if "language" in changes and "language" not in kind.published_settings(None):
        raise UserError(f"{name} takes no language. Leave that option out.")
    config = model_config(
        {"family": families[model_type], "pretrained": name} | kind.published_settings(language) | changes
    )
    model = kind.create(config, kind.own_tokenizer(config) or CharacterTokenizer(" "), Origin())
    return model.eval(), ModelMetadata(asdict(config))
