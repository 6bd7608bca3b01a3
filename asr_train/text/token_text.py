"""Turns a domain's text into a model's tokens, in the way in which that model would write it."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import regex

from asr_train.text.ngrams import ENDS_SENTENCE, SILENT
from asr_train.text.scripts import ends_sentence, is_only_marks
from asr_train.text.tokenizers import Tokenizer

# Marks that stand within a word, as in don't, e-mail or 9:15, belong to it.
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}%&]+(?:(?:['-]|(?<=\d)[.,:](?=\d))[\p{L}\p{M}\p{N}]+)*")
_SENTENCE_BREAK = re.compile(r"(?<=[.?!…؟۔।॥።։])[\"'»”’)\]]*\s+|(?<=[。？！])")
_OF_PRINT = str.maketrans({"’": "'", "\N{SOFT HYPHEN}": "", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_WORDS_REMEMBERED = 1 << 20
_MOST_COUNTED = 120_000_000  # symbols times the order, which take about 3 GB to count


def sentences_of(paragraph: str) -> list[str]:
    return _SENTENCE_BREAK.split(paragraph)


def spoken_words(sentence: str) -> list[str]:
    return _WORD.findall(sentence if sentence.isascii() else sentence.translate(_OF_PRINT))


def token_symbols(tokenizer: Tokenizer) -> np.ndarray:
    """[tokens]: what the language model reads for each. Tokens that differ only in case are one symbol."""
    firsts: dict[str, int] = {}
    symbols = []
    for token, piece in enumerate(tokenizer.pieces()):
        is_within_a_word = piece in ("'", "-", " ")
        if not tokenizer.is_text(token) or piece.startswith("<|"):
            symbols.append(SILENT)
        elif is_only_marks(piece) and not is_within_a_word:
            symbols.append(ENDS_SENTENCE if ends_sentence(piece) else SILENT)
        else:
            symbols.append(firsts.setdefault(piece.casefold(), token))
    return np.array(symbols, np.int32)


class TokenText:
    """The symbols of many sentences, in one array. It needs neither their case nor their punctuation."""

    def __init__(self, tokenizer: Tokenizer, order: int = 4) -> None:
        """`order` is that of the n-grams which will be counted."""
        self.tokenizer = tokenizer
        self.symbols = token_symbols(tokenizer)
        self.start = len(tokenizer)
        self.end = self.start + 1
        self.words = 0
        self.unspelt = Counter[str]()
        self.stride = 1  # of a text that is too long, it keeps one in so many sentences
        self.sentences = 0
        self._most_symbols = _MOST_COUNTED // order
        self._text = array("i")
        self._symbols_of = lru_cache(_WORDS_REMEMBERED)(self._encode)
        pieces = tokenizer.pieces()
        has_word_starts = any(piece.startswith(" ") and piece.strip() for piece in pieces)
        self._space = [pieces.index(" ")] if " " in pieces and not has_word_starts else []

    def add(self, words: Sequence[str]) -> None:
        """Adds a sentence. A word that the model cannot spell is left out."""
        self.sentences += 1
        self.words += len(words)
        if (self.sentences - 1) % self.stride:
            return
        self._text.append(self.start)
        for word in words:
            symbols = self._symbols_of(word)
            self._text.extend(symbols)
            if not symbols:
                self.unspelt[word] += self.stride
        if self._space and self._text[-1] == self._space[0]:
            self._text.pop()
        self._text.append(self.end)
        if len(self._text) > self._most_symbols:
            self._drop_every_other_sentence()

    def _drop_every_other_sentence(self) -> None:
        text = self.as_array()
        is_odd = np.logical_xor.accumulate(text == self.start)
        self._text = array("i", text[is_odd].tobytes())
        self.stride *= 2

    def as_array(self) -> np.ndarray:
        return np.frombuffer(self._text, np.int32)

    def _encode(self, word: str) -> array:
        """A word in one case takes the case that needs the fewest tokens, which is the one that the model knows."""
        forms = [word]
        if word.isupper() or word.islower() or not self.tokenizer.spells(word):
            forms = [word.lower(), word.capitalize(), word.upper()]
        spellings = {form: self.tokenizer.encode_following(form) for form in forms}
        best = next(filter(self.tokenizer.spells, sorted(spellings, key=lambda form: len(spellings[form]))), None)
        if best is None:
            return array("i")
        symbols = self.symbols[spellings[best]]
        return array("i", [*symbols[symbols >= 0].tolist(), *self._space])
