"""Imports a family's code, and builds its models."""

from typing import Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.user_code import import_named
from asr_train.models.config import ModelConfig
from asr_train.models.contract import ClassFamily, Family, Origin, Recogniser
from asr_train.models.deferred import deferring, is_deferring
from asr_train.models.families import BUILT_IN, GENERAL
from asr_train.models.language import LanguageState
from asr_train.text.tokenizers import Tokenizer


def find_family(name: str) -> Family:
    """A built-in family, or that of a user's `module:Class`."""
    target = name
    if name in BUILT_IN:
        target = BUILT_IN[name].family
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


def family_for(hub_config: Any) -> str:
    """The family that runs the Hugging Face model with this config, or says why it cannot."""
    for name in BUILT_IN:
        if find_family(name).runs(hub_config):
            return name
    return GENERAL
