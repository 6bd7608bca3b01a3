"""Gives a hypothesis a bonus for each letter of a listed phrase that it writes.

Phrases are matched by their letters, so any letter case and any way of cutting them into tokens counts. A phrase that
is only begun gets its bonus as an advance, which keeps it in the beam, and loses that if it goes on otherwise.
"""

import logging
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from asr_train.core.errors import UserError, counted, some
from asr_train.search.hypothesis import BeamSettings
from asr_train.text.scripts import is_a_word, mixed_units
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LETTERS_IN_A_CHARACTER = 3  # of Chinese or Japanese
_MOST_LETTERS_A_TOKEN = 3


class Match(NamedTuple):
    begun: str  # the longest end of the text that a phrase begins with
    earned: float  # for whole phrases
    bonus: float  # that, and the advance


START = Match(" ", 0.0, 0.0)


class Hotwords:
    def __init__(self, phrases: Sequence[str], weight: float, tokenizer: Tokenizer) -> None:
        self.weight = weight
        self.pieces = [_folded(piece) for piece in tokenizer.pieces()]
        self.spellings = _spellings(phrases, tokenizer)
        self.tokenizer = tokenizer
        self.worths = {_pattern(each): self.worth(each) for each in self.spellings}
        self.advances = {" ": 0.0}  # for each beginning of a phrase
        for pattern, worth in self.worths.items():
            rate = worth / _letters(pattern)
            for begun in (pattern[:end] for end in range(len(pattern))):
                self.advances[begun] = max(self.advances.get(begun, 0.0), rate * _letters(begun))
        self._read = lru_cache(maxsize=1 << 16)(self._read_anew)

    def after(self, match: Match, token: int) -> Match:
        return self._after(match, self.pieces[token])

    def after_word(self, match: Match, word: str) -> Match:
        return self._after(match, _pattern(word))

    def at_the_end(self, match: Match) -> float:
        return self._after(match, " ").earned

    def worth(self, phrase: str) -> float:
        """A token takes only one frame. If it earned much, it would be written into any pause."""
        return self.weight * min(_letters(_folded(phrase)), _MOST_LETTERS_A_TOKEN * len(self.tokenizer.encode(phrase)))

    def _after(self, match: Match, text: str) -> Match:
        begun, gain, advance = self._read(match.begun, text)
        return Match(begun, match.earned + gain, match.earned + gain + advance)

    def _read_anew(self, begun: str, text: str) -> tuple[str, float, float]:
        gain = 0.0
        for character in text:
            if character != " " or not begun.endswith(" "):
                ends = [(begun + character)[start:] for start in range(len(begun) + 2)]
                gain += sum(self.worths.get(end, 0.0) for end in ends)
                begun = next(end for end in ends if end in self.advances)
        return begun, gain, self.advances[begun]


def hotwords_of(settings: BeamSettings, tokenizer: Tokenizer) -> Hotwords | None:
    is_biased = settings.hotwords and settings.hotword_weight
    if is_biased:
        return Hotwords(settings.hotwords, settings.hotword_weight, tokenizer)
    return None


def _letters(text: str) -> int:
    return sum(_LETTERS_IN_A_CHARACTER if is_a_word(each) else each != " " for each in text)


def _folded(text: str) -> str:
    """In lower case, with a space for all that can end a word."""
    text = text.replace("’", "'").replace("İ", "i").replace("ı", "i").casefold()
    return "".join(each if each == "'" or unicodedata.category(each)[0] not in "PZ" else " " for each in text)


def _pattern(phrase: str) -> str:
    """With a space at each end, so that only whole words match, unless the script is written without spaces."""
    text = " ".join(_folded(phrase).split())
    before, after = (" " * (len(mixed_units(2 * end)) == 1) for end in (text[:1], text[-1:]))
    return before + text + after


def _spellings(phrases: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Each phrase in a form that the model can write."""
    found = []
    foreign = []
    for phrase in (" ".join(unicodedata.normalize("NFC", each).split()) for each in phrases):
        plain = " ".join(_folded(phrase).split())
        forms = (phrase, phrase.lower(), phrase.upper(), plain, plain.upper())
        form = next((each for each in forms if _is_spelt_by_pieces(each, tokenizer)), None)
        found += [form] if plain and form else []
        foreign += [] if plain and form else [phrase]
    if not found:
        raise UserError(f"The model can spell none of the hotwords, such as {some(foreign)}. Use its own alphabet.")
    if foreign:
        logger.warning(
            "The model cannot spell %s, and so gets no help: %s", counted(len(foreign), "hotword"), some(foreign)
        )
    return found


def _is_spelt_by_pieces(text: str, tokenizer: Tokenizer) -> bool:
    """A character that is written as several bytes is not."""
    return not tokenizer.unknown(text) and all(
        "\N{REPLACEMENT CHARACTER}" not in tokenizer.decode([token]) for token in tokenizer.encode(text)
    )
