"""The Conformer's settings. The defaults are `conformer_small`."""

from dataclasses import dataclass, field
from typing import Literal

from asr_train.audio.specaugment import SpecAugmentConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Fraction, NonNegative, Share, Whole
from asr_train.models.contract import ModelConfig


@dataclass(frozen=True)
class ConformerConfig(ModelConfig):
    mel_bins: Count = 80
    normalise_each_bin: bool = True
    subsampling: Literal[2, 4, 8] = 4
    subsampling_channels: Count = 32
    separable_subsampling: bool = False
    layers: Count = 4
    width: Count = 144
    heads: Count = 4
    self_attention: bool = True  # in the encoder
    feed_forward: Count = 576
    macaron: bool = True  # a feed-forward module at the start of each block too
    kernel: Count = 15
    dropout: Fraction = 0.1
    layer_drop: Fraction = 0.0
    experts: Count = 1
    experts_per_frame: Count = 1
    balance_weight: NonNegative = 0.01
    decoder_layers: Whole = 0
    ctc_weight: Share = 1.0
    consistency_weight: NonNegative = 0.0
    label_smoothing: Fraction = 0.1
    specaugment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UserError(f"model.width={self.width} must be a multiple of twice model.heads={self.heads}.")
        if self.experts_per_frame > self.experts:
            raise UserError(f"model.experts_per_frame is above model.experts={self.experts}. Raise that.")
        if self.kernel % 2 == 0:
            raise UserError(f"model.kernel={self.kernel} must be odd.")
        if not 4 <= self.mel_bins <= 128:
            raise UserError(f"model.mel_bins={self.mel_bins} must be from 4 to 128.")
        if self.decoder_layers and self.ctc_weight in (0, 1):
            raise UserError(
                f"model.ctc_weight={self.ctc_weight:g} would leave CTC or the decoder untrained. "
                "With model.decoder_layers above 0, set it between 0 and 1; 0.3 is usual."
            )
        if not self.decoder_layers and self.ctc_weight != 1:
            raise UserError(
                "model.ctc_weight below 1 needs a decoder. Set model.decoder_layers, or model.ctc_weight=1."
            )
