"""The settings and the state of `model=whisper`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.schema import Range, Share, Whole
from asr_train.core.windows import WHOLE_SEGMENT
from asr_train.models.config import PretrainedConfig, PretrainedState


@dataclass(frozen=True)
class WhisperConfig(PretrainedConfig):
    family: str = "whisper"
    pretrained: str = "openai/whisper-tiny"
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None  # by default that of the pretrained model
    window: Literal["sparse", "real", "full"] = "sparse"
    decoding_window: Literal["real", "full"] = "full"
    freeze_encoder: bool = False
    specaugment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)
    freeze_embeddings: bool = True
    language_map: dict[str, str] | None = None
    join_share: Share = 0.5
    timestamp_share: Share = 0.5
    split_seconds: Annotated[float, Range(f"a number, {WHOLE_SEGMENT:g} or more", WHOLE_SEGMENT)] | None = 7.0
    prompt_share: Share = 0.3
    no_speech_share: Share = 0.03
    decodable_targets: bool = True  # whether targets start as decoding does, and none of their tokens is suppressed


@dataclass(frozen=True)
class WhisperState(PretrainedState):
    allowed_tokens: list[Whole] = field(default_factory=list)  # which the targets hold, so decoding must not suppress
    new_tokens: list[Whole] = field(default_factory=list)  # of a script, in the places of the pretrained model's
    sinks: list[Whole] = field(default_factory=list)  # the frames of padding that a sparse window keeps
