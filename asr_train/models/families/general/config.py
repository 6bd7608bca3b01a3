"""The settings and the state of `model=pretrained`."""

from dataclasses import dataclass, field

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import Factor
from asr_train.models.config import PretrainedConfig, PretrainedState
from asr_train.models.families import GENERAL


@dataclass(frozen=True)
class GeneralConfig(PretrainedConfig):
    family: str = GENERAL
    language: str | None = None  # for utterances without their own
    adapter: str | None = None  # one of MMS's; by default that of the language
    new_head: bool = False
    freeze_encoder: bool = False
    freeze_feature_extractor: bool = True
    new_lr_scale: Factor = 10.0  # for LoRA, and for an output layer that is new or has grown
    specaugment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)

    def __post_init__(self) -> None:
        if not self.pretrained:
            raise UserError(
                "model=pretrained needs a name or a folder, as in model.pretrained=nvidia/parakeet-tdt-0.6b-v3."
            )


@dataclass(frozen=True)
class GeneralState(PretrainedState):
    adapter: str | None = None  # the one of MMS's that it has
    clip_by_clip: bool = False  # whether padding changes what the encoder gives
    unused_weights: list[str] = field(default_factory=list)  # which the loss does not depend on, and so are frozen
    new_rows: bool = False  # whether the vocabulary is new or has grown
