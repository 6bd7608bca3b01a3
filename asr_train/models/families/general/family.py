"""The general family, which finds the adapter for a model's kind."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asr_train.core.errors import UserError, import_extra
from asr_train.models import hf, hub, vocabulary
from asr_train.models.contract import Family, Origin
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.families.general.audio_llm import PretrainedAudioLlm
from asr_train.models.families.general.config import GeneralConfig
from asr_train.models.families.general.ctc import PretrainedCtc
from asr_train.models.families.general.encoder_decoder import PretrainedEncoderDecoder
from asr_train.models.families.general.moonshine import Moonshine
from asr_train.models.families.general.nemotron import Nemotron
from asr_train.models.families.general.prompted import Prompter
from asr_train.models.families.general.quirks import quirks_of
from asr_train.models.families.general.transducer import PretrainedTransducer
from asr_train.models.families.general.trial import try_out
from asr_train.text.tokenizers import Tokenizer

KINDS: tuple[type[Adapter], ...] = (
    PretrainedCtc,
    Nemotron,
    PretrainedTransducer,
    PretrainedAudioLlm,
    Moonshine,
    PretrainedEncoderDecoder,
)


class GeneralFamily(Family):
    config_class = GeneralConfig

    def create(self, config: GeneralConfig, tokenizer: Tokenizer, origin: Origin) -> Adapter:
        with _opened(config, origin) as (kind, part):
            model = kind(config, tokenizer, origin, part)
            if not origin.folder:  # a stored model was checked when its run began
                _require_settings_to_apply(model, part.source)
                try_out(model)
        return model

    def own_tokenizer(self, config: GeneralConfig) -> Tokenizer | None:
        with _opened(config, Origin()) as (kind, part):
            if config.new_head:
                return None
            return kind.tokenizer_of(part, config.adapter or config.language)

    def vocabulary_weights(self, config: GeneralConfig) -> tuple[str, ...]:
        with _opened(config, Origin()) as (kind, part):
            return tuple(f"network.{name}" for name in vocabulary.axes(kind.auto_class_for(part.config), part.config))

    def needs_language(self, config: GeneralConfig) -> bool:
        with _opened(config, Origin()) as (kind, part):
            return kind.is_prompted and Prompter(part.read("AutoProcessor"), quirks_of(part.config)).needs_language


FAMILY = GeneralFamily()


def kind_of(hub_config: Any, name: str) -> type[Adapter]:
    """The adapter for the model with this config."""
    refusal = quirks_of(hub_config).refusal
    if refusal:
        raise _refusal(hub_config, name, refusal)
    for kind in KINDS:
        if kind.auto_class_for(hub_config):
            return kind
    reason = "transformers has no CTC model, transducer, speech-to-text model or audio LLM of that type"
    raise _refusal(hub_config, name, reason)


def _require_settings_to_apply(model: Adapter, name: str) -> None:
    config = model.config
    if not config.freeze_feature_extractor and not model.has_feature_extractor:
        raise UserError(f"model.freeze_feature_extractor does not apply to {name}, which has none. Remove it.")
    if config.new_lr_scale != GeneralConfig.new_lr_scale and model.is_prompted and not config.lora.rank:
        raise UserError(f"For {name}, model.new_lr_scale acts only on LoRA. Set model.lora.rank, or remove it.")


@contextmanager
def _opened(config: GeneralConfig, origin: Origin) -> Iterator[tuple[type[Adapter], hub.Part]]:
    """Opens the source, and turns any error into a refusal. An odd architecture may fail anywhere, in any way."""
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
        with hf.quietly(), warnings.catch_warnings(action="ignore"):
            yield kind, part
    except (UserError, MemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        raise _refusal(part.config, part.source, f"{type(error).__name__}: {first_line}") from error


def _refusal(hub_config: Any, name: str, reason: str) -> UserError:
    return UserError(f"{name} is a {hub_config.model_type} model, which cannot be run here: {reason.rstrip('.')}.")
