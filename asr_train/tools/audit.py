"""Scores how far each transcript is from what a model hears."""

import re
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.text.normalise import NAMED
from asr_train.text.sounds import romanised

_SPARE_LETTERS = 5  # so that one misheard letter does not condemn a short clip
_LEAST_EXCESS = 0.2
_SPREADS = 3
_DIGIT = re.compile(r"\d")
UNRELATED = 0.6  # two sentences that have nothing to do with each other score more


def mismatch(text: str, heard: str) -> float:
    """From 0 to below 1: the share of letters that differ, without regard to case, spaces, punctuation or script."""
    score = _difference(text, heard)
    if _DIGIT.search(text + heard):  # the other may have an English number in words
        return min(score, _difference(NAMED["english"](text), NAMED["english"](heard)))
    return score


def _difference(text: str, heard: str) -> float:
    written = romanised(text)
    spoken = romanised(heard)
    return Levenshtein.distance(written, spoken) / (max(len(written), len(spoken)) + _SPARE_LETTERS)


def usual_limit(scores: Sequence[float]) -> float:
    """The score above which a transcript stands out from the model's ordinary mistakes on this corpus."""
    lower, median, upper = np.percentile(scores, [25, 50, 75])
    # Where over a quarter are wrong, the spread is that between right and wrong ones.
    return round(float(max(median + _LEAST_EXCESS, min(median + _SPREADS * (upper - lower), UNRELATED))), 3)
