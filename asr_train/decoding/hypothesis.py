"""What a search finds."""

from typing import NamedTuple


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float  # a natural log; comparable only within one method


class Word(NamedTuple):
    word: str
    start: float  # seconds from the start of the utterance
    end: float
    confidence: float


class Transcript(NamedTuple):
    nbest: list[tuple[str, float]]  # texts with their scores, best first; never empty
    words: list[Word] | None = None
    confidence: float = 0.0  # of the best: its probability for each token, as a geometric mean

    @property
    def text(self) -> str:
        return self.nbest[0][0]
