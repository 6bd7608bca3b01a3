"""The families of models, and how `model.family` finds a class and its settings. A new family gets a line here."""

from collections.abc import Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import build
from asr_train.core.user_code import import_named
from asr_train.models.contract import ModelConfig, Origin, Recogniser
from asr_train.models.deferred import deferring, is_deferring
from asr_train.text.tokenizers import Tokenizer

GENERAL = "pretrained"  # takes the Hugging Face models that have no family of their own
BUILT_IN = {
    "conformer": "asr_train.models.families.conformer:Conformer",
    "whisper": "asr_train.models.families.whisper.model:Whisper",
    "wav2vec2": "asr_train.models.families.wav2vec2:Wav2Vec2",
    "speech_llm": "asr_train.models.families.speech_llm.model:SpeechLlm",
    GENERAL: "asr_train.models.families.general.family:AnyPretrained",
}


def model_class(family: str) -> type[Recogniser]:
    """A built-in family, or a user's `module:Class`."""
    module, _, name = BUILT_IN.get(family, family).partition(":")
    if not name:
        raise UserError(f"Unknown model.family '{family}'. {suggest(family, BUILT_IN)} Your own is module:Class.")
    found = import_named(f"{module}:{name}", "model.family")
    if not (isinstance(found, type) and issubclass(found, Recogniser)):
        raise UserError(f"model.family={family}: {module} has no subclass of Recogniser named {name}.")
    return found


def create_model(config: ModelConfig, tokenizer: Tokenizer, origin: Origin) -> Recogniser:
    """A user's own class is never deferred, since it may read or change any weight while it is built."""
    with deferring(is_deferring() and config.family in BUILT_IN):
        return model_class(config.family).create(config, tokenizer, origin)


def model_config(values: Any) -> ModelConfig:
    if not isinstance(values, Mapping):
        raise UserError(f"model is {values!r}, but must be a mapping. Choose one with model=conformer_small.")
    family = str(values.get("family", ModelConfig.family))
    if family == ModelConfig.family and "pretrained" in values:
        raise UserError("model.pretrained does not apply to a Conformer. Add model=pretrained.")
    return build(model_class(family).config_class, values, "model")


def family_for(hub_config: Any) -> str:
    """The family that runs the Hugging Face model with this config, or says why it cannot."""
    return next((family for family in BUILT_IN if model_class(family).runs(hub_config)), GENERAL)
