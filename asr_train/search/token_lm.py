"""A scorer for an n-gram model over a recogniser's own tokens, so that any word can still be written.

Exports copy this file, so it imports no torch.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from asr_train.search.scorer import Scored, Scorer
from asr_train.text.ngrams import ENDS_SENTENCE, SILENT, Level, NgramModel

SUFFIX = ".ngrams"  # of its file, which is in the format of safetensors
LM = f"lm{SUFFIX}"  # in a model's folder or an export

# The recogniser knows how common words are. With this share of their plain scores taken off, a word that a short text
# lacks is not held against it twice.
_UNIGRAM_SHARE = 0.5
_SCORES_REMEMBERED = 1 << 24


def is_of_tokens(lm: str | None) -> bool:
    """Whether a language model's file is of this kind, and not of words."""
    return bool(lm and lm.endswith(SUFFIX))


class TokenModel(NamedTuple):
    ngrams: NgramModel
    symbols: np.ndarray  # [tokens]: what the n-grams have for each
    vocabulary: str  # a hash of the tokens' texts

    @classmethod
    def read(cls, path: Path) -> Self:
        from safetensors.numpy import load_file  # an export without a language model does without that package

        arrays = load_file(path)
        order = len(arrays) // len(Level._fields)
        levels = [Level(*(arrays[f"{name}.{size}"] for name in Level._fields)) for size in range(order)]
        return cls(NgramModel(levels), arrays["symbols"], arrays["vocabulary"].tobytes().decode())

    def as_bytes(self) -> bytes:
        from safetensors.numpy import save

        arrays = {"symbols": self.symbols, "vocabulary": np.frombuffer(self.vocabulary.encode(), np.uint8)}
        for size, level in enumerate(self.ngrams.levels):
            arrays |= {f"{name}.{size}": values for name, values in level._asdict().items()}
        return save(arrays)


class TokenScorer(Scorer):
    """Its state is the last few symbols."""

    tokens_to_try = 8

    def __init__(self, model: TokenModel, weight: float, bonus: float) -> None:
        """`bonus` is added to each token's score before the weight, so that a search does not save on tokens."""
        self.ngrams = model.ngrams
        self.symbols = dict(enumerate(model.symbols.tolist()))
        self.weight = weight
        self.bonus = bonus
        self.context = len(self.ngrams.levels) - 1
        self.offsets = bonus - _UNIGRAM_SHARE * np.nan_to_num(self.ngrams.levels[0].scores, neginf=0.0)
        self._gains = lru_cache(max(_SCORES_REMEMBERED // self.ngrams.symbols, 1))(self._gains_after)

    def start(self) -> Scored:
        return Scored((self.ngrams.start,), 0.0, 0.0)

    def extend(self, scored: Scored, token: int) -> Sequence[Scored]:
        symbol = self.symbols.get(token, SILENT)
        if symbol == SILENT:
            return (scored,)
        if symbol == ENDS_SENTENCE:
            return (Scored((self.ngrams.start,), scored.earned, scored.earned),)
        total = scored.earned + self._gains(scored.state).item(symbol)
        return (Scored((*scored.state, symbol)[-self.context :], total, total),)

    def finish(self, scored: Scored) -> float:
        """A clip need not end where a sentence does."""
        return scored.earned

    def _gains_after(self, history: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self.weight * (self.ngrams.scores_after(history) + self.offsets))
