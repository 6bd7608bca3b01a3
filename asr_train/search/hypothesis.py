"""What a search is told, and what it finds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from asr_train.search.scorer import Scorer


class SearchOptions(NamedTuple):
    """How one call searches. The default is greedy search."""

    beam: int | None = None  # None is greedy, which for CTC differs from a beam of 1: it sums over no alignments
    length_penalty: float = 0.0  # a token-by-token search divides scores by the length to this power
    scorers: Sequence[Scorer] = ()
    banned: Sequence[int] = ()  # tokens that are never written; the head takes them out of its scores


class Emission(NamedTuple):
    """A token, with the frame in which a frame-synchronous search wrote it."""

    token: int
    frame: int
    log_probability: float
    frames: int = 1  # how long it lasts


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float  # a natural log; comparable only within one method
    log_probability: float = math.nan  # before any length penalty; only a token-by-token search knows it
    emissions: Sequence[Emission] = ()  # of its tokens; only a frame-synchronous search knows them
    has_failed: bool = False  # it looped or reached its token limit, so the audio should be decoded again in parts


class Word(NamedTuple):
    word: str
    start: float  # seconds from the start of the utterance
    end: float
    confidence: float
    # Only of a phrase in a script without spaces, such as Thai: its tokens, with times that count from its start.
    parts: tuple["Word", ...] = ()

    def as_json(self) -> dict[str, str | float]:
        return {"word": self.word, "start": self.start, "end": self.end, "confidence": self.confidence}


class Segment(NamedTuple):
    start: float
    end: float
    text: str
