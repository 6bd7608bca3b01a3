"""The settings that several families of models share."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Factor, Fraction, NonNegative, Share, Whole, Width, up_to


@dataclass(frozen=True)
class ModelConfig:
    family: str = "conformer"
    freeze: list[str] = field(default_factory=list)

    source_keys: ClassVar[tuple[str, ...]] = ()  # the settings that only say where pretrained weights are


@dataclass(frozen=True)
class TransducerConfig:
    """The `model.transducer` settings."""

    width: Annotated[int, up_to(16_384, least=0)] = 0  # of the predictor and the joiner; 0: no transducer
    context: Annotated[int, up_to(16)] = 2  # how many of the last tokens the predictor sees
    predictor_drop: Fraction = 0.0  # the share of positions at which training hides the predictor altogether
    prune_range: Annotated[int, up_to(1_000, least=2)] | None = 5  # None: the full loss
    one_token_a_frame: bool = True  # whether the loss counts only the paths that a search can take
    warmup_steps: Whole = 500  # over which the weight moves from the simple loss to the pruned one

    def __post_init__(self) -> None:
        if not self.width and any(value != getattr(TransducerConfig, name) for name, value in vars(self).items()):
            raise UserError("The model.transducer settings need a transducer. Set model.transducer.width, such as 256.")

    def require_share_of_the_loss(self, ctc_weight: float) -> None:
        if self.width and ctc_weight == 1:
            raise UserError(
                "model.ctc_weight=1 would leave the transducer untrained. Lower it; 0.2 is usual. "
                "For CTC alone, set model.transducer.width=0."
            )


@dataclass(frozen=True)
class HeadsConfig(ModelConfig):
    """The settings of our heads. An encoder's config adds its own to these."""

    ctc_weight: Share = 1.0
    consistency_weight: NonNegative = 0.0
    decoder_layers: Annotated[int, up_to(1_000, least=0)] = 0
    heads: Count = 4  # of each attention layer
    feed_forward: Width = 576
    dropout: Fraction = 0.1
    label_smoothing: Fraction = 0.1
    transducer: TransducerConfig = field(default_factory=TransducerConfig, kw_only=True)

    def __post_init__(self) -> None:
        if self.decoder_layers and self.ctc_weight in (0, 1):
            raise UserError(
                f"model.ctc_weight={self.ctc_weight:g} would leave CTC or the decoder untrained. "
                "With model.decoder_layers above 0, set it between 0 and 1; 0.3 is usual."
            )
        self.transducer.require_share_of_the_loss(self.ctc_weight)
        if not (self.decoder_layers or self.transducer.width) and self.ctc_weight != 1:
            raise UserError(
                "model.ctc_weight below 1 needs a decoder or a transducer. Set model.decoder_layers or "
                "model.transducer.width, or model.ctc_weight=1."
            )
        if self.consistency_weight and not self.ctc_weight:
            raise UserError("model.consistency_weight acts on CTC, which model.ctc_weight=0 leaves out. Raise that.")


@dataclass(frozen=True)
class LoraConfig:
    rank: Annotated[int, up_to(4_096, least=0)] | Literal["auto"] = 0  # 0: no LoRA
    alpha: Factor | None = None  # by default twice the rank
    targets: list[str] = field(default_factory=list)  # by default every linear layer in a block

    def __post_init__(self) -> None:
        if not self.rank and (self.alpha or self.targets):
            raise UserError("model.lora.alpha and targets act only with LoRA on. Set model.lora.rank, such as 16.")


@dataclass(frozen=True)
class PretrainedConfig(ModelConfig):
    pretrained: str = ""
    dropout: Fraction | None = None  # by default the pretrained model's own
    lora: LoraConfig = field(default_factory=LoraConfig)
    revision: str | None = None

    source_keys: ClassVar[tuple[str, ...]] = ("pretrained", "revision")


@dataclass(frozen=True)
class PretrainedState:
    """What a run finds out about its model. It is stored in model.json, and nobody sets it."""
