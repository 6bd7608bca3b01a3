"""The Conformer's settings. The defaults are `model=conformer`, and the other files in conf/model change them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Fraction, NonNegative, Repeats, Share, up_to
from asr_train.models.config import HeadsConfig

Milliseconds = Annotated[int, up_to(60_000, least=10)]


@dataclass(frozen=True)
class ChunksConfig:
    """In training, each clip draws a chunk size, evenly on a logarithmic scale, or is heard whole."""

    shortest_ms: Milliseconds = 160
    longest_ms: Milliseconds = 1280
    whole_share: Share = 0.3
    left_ms: Milliseconds = 2560  # how far attention reaches back before a chunk, in training and in decoding
    lookahead: Annotated[int, up_to(16, least=0)] = 2  # frames that a convolution sees ahead, within its chunk

    def __post_init__(self) -> None:
        if self.shortest_ms > self.longest_ms:
            raise UserError("model.chunks.shortest_ms is above model.chunks.longest_ms. Raise that.")


@dataclass(frozen=True)
class ConformerConfig(HeadsConfig):
    """The encoder shares `heads`, `feed_forward` and `dropout` with the attention decoder."""

    mel_bins: Count = 80
    normalise_each_bin: bool = True
    subsampling: Literal[2, 4, 8] = 4
    subsampling_channels: Annotated[int, up_to(4_096)] = 32
    separable_subsampling: bool = False
    layers: Repeats = 4
    width: Annotated[int, up_to(16_384)] = 144
    self_attention: bool = True  # in the encoder
    macaron: bool = True  # a feed-forward module at the start of each block too
    kernel: Repeats = 15
    layer_drop: Fraction = 0.0
    experts: Repeats = 1
    experts_per_frame: Count = 1
    balance_weight: NonNegative = 0.01
    specaugment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)
    features: Literal["kaldi", "sherpa"] = "kaldi"  # sherpa-onnx runs a transducer only on its own filterbanks
    streaming: bool = False
    chunks: ChunksConfig = field(default_factory=ChunksConfig, kw_only=True)
    deep_subsampling: bool = False

    @property
    def has_sherpas_features(self) -> bool:
        return self.features == "sherpa"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            raise UserError(f"model.width={self.width} must be a multiple of twice model.heads={self.heads}.")
        if self.experts_per_frame > self.experts:
            raise UserError(f"model.experts_per_frame is above model.experts={self.experts}. Raise that.")
        if self.deep_subsampling and self.separable_subsampling:
            raise UserError("model.separable_subsampling acts only with model.deep_subsampling=false. Choose one.")
        if self.kernel % 2 == 0:
            raise UserError(f"model.kernel={self.kernel} must be odd.")
        if not 4 <= self.mel_bins <= 128:
            raise UserError(f"model.mel_bins={self.mel_bins} must be from 4 to 128.")
        if not self.streaming and self.chunks != ChunksConfig():
            raise UserError("The model.chunks settings act only with model.streaming=true. Set that, or remove them.")
