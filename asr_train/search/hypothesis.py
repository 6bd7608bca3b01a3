"""What a search is told, and what it finds."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class BeamSettings(Protocol):
    """The part of the `decoding` settings that a head's beam search may read."""

    @property
    def beam(self) -> int: ...
    @property
    def length_penalty(self) -> float: ...
    @property
    def lm(self) -> str | None: ...
    @property
    def lm_weight(self) -> float: ...
    @property
    def word_bonus(self) -> float: ...
    @property
    def hotwords(self) -> Sequence[str]: ...
    @property
    def hotword_weight(self) -> float: ...


class Emission(NamedTuple):
    token: int
    frame: int
    log_probability: float
    frames: int = 1  # how long it lasts


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float  # a natural log; comparable only within one method
    log_probability: float = math.nan  # before any length penalty; only a token-by-token search knows it
    emissions: Sequence[Emission] = ()  # of its tokens; only a frame-by-frame search knows them


class Word(NamedTuple):
    word: str
    start: float  # seconds from the start of the utterance
    end: float
    confidence: float


class Segment(NamedTuple):
    start: float
    end: float
    text: str
