"""The settings of `model=wav2vec2`."""

from dataclasses import dataclass, field

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import Share
from asr_train.models.config import PretrainedConfig, TransducerConfig


@dataclass(frozen=True)
class Wav2Vec2Config(PretrainedConfig):
    family: str = "wav2vec2"
    pretrained: str = "facebook/wav2vec2-base-960h"
    new_head: bool = False
    freeze_feature_extractor: bool = True
    # Over the projected features, of which there are 50 a second.
    specaugment: SpecAugmentConfig = field(default_factory=lambda: SpecAugmentConfig(1, 64, 1.0, 10))
    transducer: TransducerConfig = field(default_factory=TransducerConfig, kw_only=True)
    ctc_weight: Share = 1.0

    def __post_init__(self) -> None:
        self.transducer.require_share_of_the_loss(self.ctc_weight)
        if not self.transducer.width and self.ctc_weight != 1:
            raise UserError("model.ctc_weight below 1 needs a transducer. Set model.transducer.width, or remove it.")
