"""The families of models, by the names that `model.family` takes. A new family gets an entry in `BUILT_IN`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.core.user_code import import_named
from asr_train.models.config import ModelConfig


class BuiltIn(NamedTuple):
    """A family's two parts, as `module:name`. Its config needs no torch, so that a mistake in one shows at once."""

    config: str
    family: str


GENERAL = "pretrained"  # takes the Hugging Face models that have no family of their own

BUILT_IN = {
    "conformer": BuiltIn(
        "asr_train.models.encoders.conformer.config:ConformerConfig", "asr_train.models.families.conformer:FAMILY"
    ),
    "whisper": BuiltIn(f"{__name__}.whisper.config:WhisperConfig", f"{__name__}.whisper.model:FAMILY"),
    "wav2vec2": BuiltIn(f"{__name__}.wav2vec2.config:Wav2Vec2Config", f"{__name__}.wav2vec2.model:FAMILY"),
    "speech_llm": BuiltIn(f"{__name__}.speech_llm.config:SpeechLlmConfig", f"{__name__}.speech_llm.model:FAMILY"),
    GENERAL: BuiltIn(f"{__name__}.general.config:GeneralConfig", f"{__name__}.general.family:FAMILY"),
}


def config_class_of(family: str) -> type[ModelConfig]:
    """The settings of a built-in family, or of a user's `module:Class`."""
    if family in BUILT_IN:
        return import_named(BUILT_IN[family].config, "model.family")
    from asr_train.models.families.creating import find_family  # which imports torch

    return find_family(family).config_class


def model_config(values: Any) -> ModelConfig:
    """The `model` section of a config, checked against its family's settings."""
    if not isinstance(values, Mapping):
        raise UserError(f"model is {values!r}, but must be a mapping. Choose one with model=conformer_small.")
    family = str(values.get("family", ModelConfig.family))
    if family == ModelConfig.family and "pretrained" in values:
        raise UserError("model.pretrained does not apply to a Conformer. Add model=pretrained.")
    return build(config_class_of(family), values, "model")
