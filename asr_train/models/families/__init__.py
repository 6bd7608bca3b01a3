"""The families of models, by the names that `model.family` takes. A new family gets a line in `BUILT_IN`."""

from collections.abc import Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import build
from asr_train.core.user_code import import_named
from asr_train.models.contract import ClassFamily, Family, ModelConfig, Origin, Recogniser
from asr_train.models.deferred import deferring, is_deferring
from asr_train.models.language import LanguageState
from asr_train.text.tokenizers import Tokenizer

GENERAL = "pretrained"  # takes the Hugging Face models that have no family of their own

# A family's module is imported only when it is asked for.
BUILT_IN = {
    "conformer": "asr_train.models.families.conformer:FAMILY",
    "whisper": "asr_train.models.families.whisper.model:FAMILY",
    "wav2vec2": "asr_train.models.families.wav2vec2:FAMILY",
    "speech_llm": "asr_train.models.families.speech_llm:FAMILY",
    GENERAL: "asr_train.models.families.general.family:FAMILY",
}


def find_family(name: str) -> Family:
    """A built-in family, or that of a user's `module:Class`."""
    target = BUILT_IN.get(name, name)
    module, _, member = target.partition(":")
    if not member:
        raise UserError(f"Unknown model.family '{name}'. {suggest(name, BUILT_IN)} Your own is module:Class.")
    found = import_named(target, "model.family")
    if isinstance(found, Family):
        return found
    if isinstance(found, type) and issubclass(found, Recogniser):
        return ClassFamily(found)
    raise UserError(f"model.family={name}: {module} has no subclass of Recogniser named {member}.")


def create_model(config: ModelConfig, tokenizer: Tokenizer, origin: Origin) -> Recogniser:
    """Builds a model. A user's own is never deferred, since it may read or change any weight while it is built."""
    with deferring(is_deferring() and config.family in BUILT_IN):
        model = find_family(config.family).create(config, tokenizer, origin)
    if model.language_state == LanguageState():  # a family that goes by it while it builds has read it already
        state, _ = LanguageState.split_from(origin.state)
        model.set_language_state(state)
    return model


def model_config(values: Any) -> ModelConfig:
    """The `model` section of a config, checked against its family's settings."""
    if not isinstance(values, Mapping):
        raise UserError(f"model is {values!r}, but must be a mapping. Choose one with model=conformer_small.")
    family = str(values.get("family", ModelConfig.family))
    if family == ModelConfig.family and "pretrained" in values:
        raise UserError("model.pretrained does not apply to a Conformer. Add model=pretrained.")
    return build(find_family(family).config_class, values, "model")


def family_for(hub_config: Any) -> str:
    """The family that runs the Hugging Face model with this config, or says why it cannot."""
    for name in BUILT_IN:
        if find_family(name).runs(hub_config):
            return name
    return GENERAL
