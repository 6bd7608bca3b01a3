"""The `optim` settings, and the table of optimizers."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import Factor, Fraction, Positive, Range

OPTIMIZERS = {"adamw": "asr_train.optim.adamw:AdamW", "muon": "asr_train.optim.muon:Muon"}


@dataclass(frozen=True)
class OptimConfig:
    name: str = "adamw"
    lr: Factor | Literal["auto"] = 1e-3
    betas: list[Fraction] = field(default_factory=lambda: [0.9, 0.98])
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Range("a number from 0 to 1e6", 0, 1e6)] = 0.01
    lr_scales: dict[str, Factor] = field(default_factory=dict)  # by prefix

    def __post_init__(self) -> None:
        if self.name not in OPTIMIZERS:
            raise UserError(f"optim.name: there is no optimizer '{self.name}'. {suggest(self.name, OPTIMIZERS)}")
        if len(self.betas) != 2:
            raise UserError("optim.betas must be two numbers, such as [0.9,0.98].")
