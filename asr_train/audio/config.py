"""The settings of SpecAugment."""

from dataclasses import dataclass
from typing import Annotated

from asr_train.core.schema import NonNegative, Range, Whole, up_to


@dataclass(frozen=True)
class SpecAugmentConfig:
    frequency_masks: Annotated[int, up_to(1_000, least=0)] = 2
    frequency_width: Whole = 15
    time_masks_per_second: Annotated[float, Range("a number from 0 to 1000", 0, 1000)] = 0.8
    time_width: Whole = 20
    time_warp: Whole = 0  # the most frames by which a moment may move
    frequency_warp: NonNegative = 0.0  # the most bins by which a frequency may move

    @property
    def has_an_effect(self) -> bool:
        masks = self.frequency_masks * self.frequency_width + self.time_masks_per_second * self.time_width
        return bool(masks or self.time_warp or self.frequency_warp)
