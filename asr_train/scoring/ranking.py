"""Puts validations in order."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from asr_train.storage.files import finite

Metric = Literal["auto", "wer", "cer", "mer", "plain_wer", "plain_cer", "plain_mer", "loss"]

_LOSS_FLOOR = 0.01  # differences between losses below it mean nothing


def ranking_score(row: Mapping[str, Any], metric: str) -> float | None:
    """Scores a validation, lower being better. None if it cannot be ranked.

    `auto` adds two terms. The square root of a count of errors varies by about 0.5 through chance, whatever the
    count, so it outweighs the loss just where a set has enough errors to tell models apart. The count stops at the
    number of characters, so that output which is all wrong is not worse than none; the loss then decides.
    """
    if metric != "auto":
        return finite(row[metric])
    errors = min(row["plain_cer"] or 0.0, 100) * row["plain_characters"] / 100
    score = math.sqrt(errors)
    if row["loss"] is not None:
        score += math.log(max(row["loss"], 0) + _LOSS_FLOOR)
    return finite(score)


def is_about_as_good(score: float, best: float, metric: str) -> bool:
    if metric == "auto":
        return score <= best + 0.25
    return score <= best + 0.01 * abs(best)
