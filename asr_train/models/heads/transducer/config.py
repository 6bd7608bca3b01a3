"""The `model.transducer` settings."""

from dataclasses import dataclass
from typing import Annotated

from asr_train.core.errors import UserError
from asr_train.core.schema import Fraction, Whole, up_to


@dataclass(frozen=True)
class TransducerConfig:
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
            raise UserError("model.ctc_weight=1 would leave the transducer untrained. Lower it; 0.2 is usual.")
