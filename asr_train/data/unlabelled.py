"""The `labelling` settings, and which of a model's transcripts are too doubtful to learn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.core.schema import Range, up_to
from asr_train.text.scripts import romanised

START = "start"  # as a teacher

_SLOWEST = 1 / 3  # times the usual rate of speech
_FASTEST = 2.5


@dataclass(frozen=True)
class LabellingConfig:
    teacher: str = "auto"  # or `start`, or a model
    rounds: Annotated[int, up_to(20)] = 1
    keep_share: Annotated[float, Range("a number above 0, and at most 1", 1e-9, 1)] = 0.8
    trust_code: bool = False


class Label(NamedTuple):
    text: str
    seconds: float
    confidence: float
    agreement: float

    @property
    def doubt(self) -> float:
        return 1 - self.confidence * self.agreement


def agreement_of(nbest: Sequence[tuple[str, float]]) -> float:
    """The share of the best text's letters that the search's other texts have too, each weighed by its probability."""
    texts = [romanised(text) for text, _ in nbest]
    scores = np.nan_to_num([score for _, score in nbest], nan=-1e30, neginf=-1e30)
    similarities = [Levenshtein.normalized_similarity(texts[0], text) for text in texts]
    return float(np.average(similarities, weights=np.exp(scores - scores.max())))


def reasons_to_leave_out(labels: Sequence[Label], keep_share: float) -> list[str | None]:
    """For each label, why it is left out, if it is."""
    rates = np.array([len(romanised(label.text)) / label.seconds for label in labels])
    usual = float(np.median(rates[rates > 0])) if rates.any() else 0.0
    reasons: list[str | None] = []
    for rate in rates:
        if not rate:
            reasons.append("no words")
        elif not _SLOWEST * usual <= rate <= _FASTEST * usual:
            reasons.append("rate of speech")
        else:
            reasons.append(None)
    ranked = sorted((place for place, reason in enumerate(reasons) if not reason), key=lambda at: labels[at].doubt)
    for place in ranked[int(np.ceil(keep_share * len(ranked))) :]:
        reasons[place] = "doubt"
    return reasons
