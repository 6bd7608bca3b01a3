"""Scorers add what is known about the text, such as a language model or a list of phrases, to a beam search.

Both searches take them. A new one is a subclass of `Scorer` with a function that builds it, and a line in `SCORERS`
of inference/transcriber.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Protocol


class ScorerSettings(Protocol):
    """The `decoding` settings that scorers are built from."""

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
    @property
    def has_lexicon(self) -> bool: ...


@dataclass(slots=True, unsafe_hash=True)  # it is never changed, but a frozen one takes twice as long to make
class Scored:
    """What a scorer makes of the tokens so far. Its scores are totals, in nats, and are added to the model's."""

    state: Any  # hashable, and equal for two texts only if all that may follow scores alike
    earned: float
    bonus: float  # `earned`, and an advance that later tokens may take back


UNSCORED = Scored(None, 0.0, 0.0)


class Spelling(NamedTuple):
    """The words of a hypothesis, as a lexicon reads them."""

    tokens: list[int]  # of the whole words, in the tokenizer's own way
    cut_off: int  # how many of the hypothesis's last tokens only begin a word


class Scorer(ABC):
    """A scorer holds nothing of a search, so one serves any number of them at once."""

    # A search tries the model's likeliest tokens. A scorer that can lift one from further down asks for this many.
    tokens_to_try = 0
    # A lexicon allows only its own words. It has `spelling`, and the search merges all ways of writing those words.
    has_lexicon = False

    @abstractmethod
    def start(self) -> Scored:
        """The score of the empty text."""

    @abstractmethod
    def extend(self, scored: Scored, token: int) -> Sequence[Scored]:
        """The score after one more token. A lexicon gives none if it forbids that, and several if it is ambiguous."""

    @abstractmethod
    def finish(self, scored: Scored) -> float:
        """The total if no token follows."""

    def spelling(self, scored: Scored) -> Spelling | None:
        """The words so far, if the scorer has a lexicon."""
        return None


def combined(scorers: Sequence[Scorer]) -> Scorer | None:
    """One scorer that adds up all of these, or None if there are none."""
    if not scorers:
        return None
    if len(scorers) == 1:
        return scorers[0]
    return _Sum(scorers)


class _Sum(Scorer):
    """Several scorers as one. Its state has the `Scored` of each."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self.scorers = scorers
        self.tokens_to_try = max(scorer.tokens_to_try for scorer in scorers)
        self.has_lexicon = any(scorer.has_lexicon for scorer in scorers)

    def start(self) -> Scored:
        return _added(tuple(scorer.start() for scorer in self.scorers))

    def extend(self, scored: Scored, token: int) -> Sequence[Scored]:
        successors = [scorer.extend(part, token) for scorer, part in zip(self.scorers, scored.state, strict=True)]
        return [_added(parts) for parts in product(*successors)]

    def finish(self, scored: Scored) -> float:
        return sum(scorer.finish(part) for scorer, part in zip(self.scorers, scored.state, strict=True))

    def spelling(self, scored: Scored) -> Spelling | None:
        for scorer, part in zip(self.scorers, scored.state, strict=True):
            if scorer.has_lexicon:
                return scorer.spelling(part)
        return None


def _added(parts: tuple[Scored, ...]) -> Scored:
    return Scored(parts, sum(part.earned for part in parts), sum(part.bonus for part in parts))
