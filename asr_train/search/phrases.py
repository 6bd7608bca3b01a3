"""A scorer that finds phrases in a hypothesis, letter by letter. It needs no tokenizer, so exports can carry it."""

from collections.abc import Sequence
from functools import lru_cache

from asr_train.search.scorer import Scored, Scorer


class PhraseScorer(Scorer):
    """Its state is the longest end of the text that a phrase begins with."""

    tokens_to_try = 32

    def __init__(self, pieces: Sequence[str], worths: dict[str, float], advances: dict[str, float]) -> None:
        """`pieces` has each token's text, `worths` each phrase's bonus, and `advances` that of each beginning."""
        self.pieces = pieces
        self.worths = worths
        self.advances = advances
        self._cached_match = lru_cache(maxsize=1 << 16)(self._match)

    def start(self) -> Scored:
        return Scored(" ", 0.0, 0.0)

    def extend(self, scored: Scored, token: int) -> Sequence[Scored]:
        return (self._after(scored, self.pieces[token]),)

    def finish(self, scored: Scored) -> float:
        return self._after(scored, " ").earned

    def _after(self, scored: Scored, text: str) -> Scored:
        begun, gain, advance = self._cached_match(scored.state, text)
        earned = scored.earned + gain
        return Scored(begun, earned, earned + advance)

    def _match(self, begun: str, text: str) -> tuple[str, float, float]:
        """The state after more text, the worth of the phrases that this completes, and the new state's advance."""
        gain = 0.0
        for character in text:
            if character == " " and begun.endswith(" "):
                continue
            longer = begun + character
            suffixes = [longer[start:] for start in range(len(longer) + 1)]
            gain += sum(self.worths.get(suffix, 0.0) for suffix in suffixes)
            begun = next(suffix for suffix in suffixes if suffix in self.advances)
        return begun, gain, self.advances[begun]
