"""Scores how far each transcript is from what a model hears."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.text.sounds import romanised

_SPARE_LETTERS = 5  # so that one misheard letter does not condemn a short clip
_LEAST_EXCESS, _SPREADS = 0.2, 3


def mismatch(text: str, heard: str) -> float:
    """From 0 to below 1: the share of letters that differ, without regard to case, spaces, punctuation or script."""
    written, spoken = romanised(text), romanised(heard)
    return Levenshtein.distance(written, spoken) / (max(len(written), len(spoken)) + _SPARE_LETTERS)


def usual_limit(scores: Sequence[float]) -> float:
    """The score above which a transcript stands out from the model's ordinary mistakes on this corpus."""
    lower, median, upper = np.percentile(scores, [25, 50, 75])
    return round(float(median + max(_LEAST_EXCESS, _SPREADS * (upper - lower))), 3)
