"""Finds a model's class and settings from `model.family`."""

from collections.abc import Mapping
from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import build
from asr_train.core.user_code import import_named
from asr_train.models.contract import ModelConfig, Recogniser

BUILT_IN = {
    "conformer": "asr_train.models.conformer.model:Conformer",
    "whisper": "asr_train.models.whisper.model:Whisper",
    "wav2vec2": "asr_train.models.wav2vec2:Wav2Vec2",
    "speech_llm": "asr_train.models.speech_llm:SpeechLlm",
}
HUB_FAMILIES = {"whisper": "whisper", "wav2vec2": "wav2vec2", "hubert": "wav2vec2", "wavlm": "wav2vec2"}


def model_class(family: str) -> type[Recogniser]:
    """A built-in family, or a user's `module:Class`."""
    module, _, name = BUILT_IN.get(family, family).partition(":")
    if not name:
        raise UserError(f"Unknown model.family '{family}'. {suggest(family, BUILT_IN)} Your own is module:Class.")
    found = import_named(f"{module}:{name}", "model.family")
    if not (isinstance(found, type) and issubclass(found, Recogniser)):
        raise UserError(f"model.family={family}: {module} has no subclass of Recogniser named {name}.")
    return found


def model_config(values: Any) -> ModelConfig:
    if not isinstance(values, Mapping):
        raise UserError(f"model is {values!r}, but must be a mapping. Choose one with model=conformer_small.")
    return build(model_class(str(values.get("family", ModelConfig.family))).config_class, values, "model")
