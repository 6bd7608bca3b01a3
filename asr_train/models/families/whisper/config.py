"""Whisper's settings."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from asr_train.audio.specaugment import SpecAugmentConfig
from asr_train.core.schema import Range, Share, Whole, added_setting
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
    freeze_embeddings: bool = added_setting(True, earlier=False)
    language_map: dict[str, str] | None = added_setting(None, earlier=None)
    join_share: Share = added_setting(0.5, earlier=0.0)
    timestamp_share: Share = added_setting(0.5, earlier=0.0)
    split_seconds: Annotated[float, Range(f"a number, {WHOLE_SEGMENT:g} or more", WHOLE_SEGMENT)] | None = (
        added_setting(7.0, earlier=None)
    )
    prompt_share: Share = added_setting(0.3, earlier=0.0)
    no_speech_share: Share = added_setting(0.03, earlier=0.0)
    decodable_targets: bool = added_setting(True, earlier=False)
    allowed_tokens: list[Whole] | None = added_setting(None, earlier=None)

    learnt_keys: ClassVar[tuple[str, ...]] = ("language", "allowed_tokens")
