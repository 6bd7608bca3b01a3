"""Finds the adapter for a model's kind."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asr_train.core.errors import UserError, import_extra
from asr_train.models import hub
from asr_train.models.contract import Origin
from asr_train.models.families.general import vocabulary
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.families.general.audio_llm import PretrainedAudioLlm
from asr_train.models.families.general.config import GeneralConfig
from asr_train.models.families.general.ctc import PretrainedCtc
from asr_train.models.families.general.encoder_decoder import PretrainedEncoderDecoder
from asr_train.models.families.general.prompts import Prompter
from asr_train.models.families.general.quirks import quirks_of
from asr_train.models.families.general.transducer import PretrainedTransducer
from asr_train.models.families.general.trial import try_out
from asr_train.models.families.pretrained import Pretrained
from asr_train.text.tokenizers import Tokenizer

KINDS: tuple[type[Adapter], ...] = (PretrainedCtc, PretrainedTransducer, PretrainedAudioLlm, PretrainedEncoderDecoder)


class AnyPretrained(Pretrained):
    """Is never built itself."""

    config_class = GeneralConfig

    @classmethod
    def create(cls, config: GeneralConfig, tokenizer: Tokenizer, origin: Origin) -> Any:
        with _opened(config, origin) as (kind, part):
            model = kind(config, tokenizer, origin, part)
            if not origin.folder:  # a stored model was tried when its run began
                try_out(model)
        return model

    @classmethod
    def own_tokenizer(cls, config: GeneralConfig) -> Tokenizer | None:
        with _opened(config, Origin()) as (kind, part):
            if config.new_head:
                return None
            return kind.tokenizer_of(part, config)

    @classmethod
    def vocabulary_weights_for(cls, config: GeneralConfig) -> tuple[str, ...]:
        with _opened(config, Origin()) as (kind, part):
            return tuple(f"network.{name}" for name in vocabulary.axes(kind.auto_class_for(part.config), part.config))

    @classmethod
    def needs_language(cls, config: GeneralConfig) -> bool:
        with _opened(config, Origin()) as (kind, part):
            return kind.is_prompted and Prompter(part.read("AutoProcessor"), quirks_of(part.config)).needs_language

    @classmethod
    def published_settings(cls, language: str | None) -> dict[str, Any]:
        return {"language": language}


def kind_of(hub_config: Any, name: str) -> type[Adapter]:
    kind = next((each for each in KINDS if each.auto_class_for(hub_config)), None)
    refusal = quirks_of(hub_config).refusal
    if refusal or not kind:
        reason = refusal or "transformers has no CTC model, transducer, speech-to-text model or audio LLM of that type"
        raise _refusal(hub_config, name, reason)
    return kind


@contextmanager
def _opened(config: GeneralConfig, origin: Origin) -> Iterator[tuple[type[Adapter], hub.Part]]:
    """An architecture that differs from the others of its kind may fail anywhere, and with any error."""
    part = hub.Part("network", config.pretrained, origin, config.revision)
    kind = kind_of(part.config, part.source)
    requirement = quirks_of(part.config).requires
    if requirement:
        import_extra(*requirement)
    if config.new_head and kind.is_prompted:
        raise UserError(
            f"model.new_head is for CTC and transducers. {part.source} is prompted in its own tokens, so remove that."
        )
    try:
        with hub.quietly(), warnings.catch_warnings(action="ignore"):
            yield kind, part
    except (UserError, MemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        raise _refusal(part.config, part.source, f"{type(error).__name__}: {first_line}") from error


def _refusal(hub_config: Any, name: str, reason: str) -> UserError:
    return UserError(f"{name} is a {hub_config.model_type} model, which cannot be run here: {reason.rstrip('.')}.")
