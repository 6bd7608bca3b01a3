"""Whisper's settings."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from asr_train.audio.specaugment import SpecAugmentConfig
from asr_train.core.schema import Range, Share, Whole
from asr_train.data.breaks import WHOLE_SEGMENT
from asr_train.models.families.pretrained import PretrainedConfig


@dataclass(frozen=True)
class WhisperConfig(PretrainedConfig):
    family: str = "whisper"
    pretrained: str = "openai/whisper-tiny"
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    window: Literal["real", "full"] = "real"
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
    decodable_targets: bool = True
    allowed_tokens: list[Whole] | None = None

    learnt_keys: ClassVar[tuple[str, ...]] = ("language", "allowed_tokens")
