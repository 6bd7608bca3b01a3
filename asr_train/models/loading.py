"""Opens a model for use: one of our model folders, or a Hugging Face model as it is."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models import hub
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import HUB_FAMILIES, model_class, model_config
from asr_train.models.folder import CARD, ModelCard, build_model, load_weights, read_card, read_weights
from asr_train.text.tokenizers import CharacterTokenizer


def open_model(
    name: str, trust_code: bool = False, changes: dict[str, Any] | None = None, language: str | None = None
) -> tuple[Recogniser, ModelCard]:
    """`changes` replaces some of the model's settings. `language` is for a model that takes one and has none."""
    folder = Path(name)
    if not (folder / CARD).is_file():
        return _from_hub(name, changes or {}, language)
    card = read_card(folder)
    unset = {"language": language} if card.model.get("language", "") is None else {}
    card = replace(card, model=card.model | unset | (changes or {}))
    model = build_model(folder, card, trust_code)
    load_weights(model, read_weights(folder, model=model), folder)
    return model.eval(), card


def _from_hub(name: str, changes: dict[str, Any], language: str | None) -> tuple[Recogniser, ModelCard]:
    theirs = hub.read_config(name)
    if theirs.model_type not in HUB_FAMILIES:
        raise UserError(f"{name} is a {theirs.model_type} model. Supported as they are: {', '.join(HUB_FAMILIES)}.")
    family = HUB_FAMILIES[theirs.model_type]
    as_trained = {"window": "full", "language": language} if family == "whisper" else {}
    config = model_config({"family": family, "pretrained": name, **as_trained, **changes})
    kind = model_class(family)
    model = kind.create(config, kind.own_tokenizer(config) or CharacterTokenizer(" "), Origin())
    return model.eval(), ModelCard(asdict(config))
