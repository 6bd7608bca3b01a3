"""A scorer that gives a bonus for each letter of a listed phrase that a hypothesis writes.

Phrases are matched by their letters, so any letter case and any way of cutting them into tokens counts. A phrase that
is only begun gets its bonus as an advance, which keeps it in the beam, and loses that if it goes on otherwise.
"""

import logging
import unicodedata
from collections.abc import Sequence

from asr_train.core.errors import UserError, counted, some
from asr_train.search.phrases import PhraseScorer
from asr_train.search.scorer import Scored, Scorer, ScorerSettings
from asr_train.text.scripts import is_a_word, mixed_units
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LETTERS_IN_A_CHARACTER = 3  # of Chinese or Japanese
_MOST_LETTERS_A_TOKEN = 3
_SCALES = {"decoder": 0.5}  # by head: the factor with which one weight suits them all


def hotword_scorer(settings: ScorerSettings, tokenizer: Tokenizer, head: str) -> Scorer | None:
    """The scorer for `decoding.hotwords`. A model of words scores them itself, since its lexicon must hold them."""
    if settings.hotwords and settings.hotword_weight and not settings.has_lexicon:
        return Hotwords(settings.hotwords, _SCALES.get(head, 1.0) * settings.hotword_weight, tokenizer)
    return None


class Hotwords(PhraseScorer):
    """The phrases in the forms that a tokenizer can write, with their bonuses."""

    def __init__(self, phrases: Sequence[str], weight: float, tokenizer: Tokenizer) -> None:
        self.weight = weight
        self.tokenizer = tokenizer
        self.spellings = _spellings(phrases, tokenizer)
        worths = {_pattern(spelling): self.worth(spelling) for spelling in self.spellings}
        advances = {" ": 0.0}
        for pattern, worth in worths.items():
            rate = worth / _letters(pattern)
            for end in range(len(pattern)):
                begun = pattern[:end]
                advances[begun] = max(advances.get(begun, 0.0), rate * _letters(begun))
        super().__init__([_folded(piece) for piece in tokenizer.pieces()], worths, advances)

    def after_word(self, scored: Scored, word: str) -> Scored:
        return self._after(scored, _pattern(word))

    def worth(self, phrase: str) -> float:
        """The bonus for a phrase. It is capped for each token, or a token would be written into any pause."""
        most = _MOST_LETTERS_A_TOKEN * len(self.tokenizer.encode(phrase))
        return self.weight * min(_letters(_folded(phrase)), most)


def _letters(text: str) -> int:
    count = 0
    for character in text:
        if is_a_word(character):
            count += _LETTERS_IN_A_CHARACTER
        elif character != " ":
            count += 1
    return count


def _folded(text: str) -> str:
    """The text in lower case, with a space for all that can end a word."""
    text = text.replace("’", "'").replace("İ", "i").replace("ı", "i").casefold()
    return "".join(" " if _ends_a_word(character) else character for character in text)


def _ends_a_word(character: str) -> bool:
    return character != "'" and unicodedata.category(character)[0] in "PZ"


def _pattern(phrase: str) -> str:
    """The folded phrase between spaces, so that only whole words match, unless its script has no spaces."""
    text = " ".join(_folded(phrase).split())
    return _boundary(text[:1]) + text + _boundary(text[-1:])


def _boundary(character: str) -> str:
    """What separates a word that begins or ends with this character from its neighbour."""
    joins_its_like = len(mixed_units(character + character)) == 1
    if joins_its_like:
        return " "
    return ""


def _spellings(phrases: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Each phrase in a form that the model can write."""
    spellings = []
    foreign = []
    for given in phrases:
        phrase = " ".join(unicodedata.normalize("NFC", given).split())
        spelling = _spelling(phrase, tokenizer)
        if spelling:
            spellings.append(spelling)
        else:
            foreign.append(phrase)
    if not spellings:
        raise UserError(f"The model can spell none of the hotwords, such as {some(foreign)}. Use its own alphabet.")
    if foreign:
        logger.warning(
            "The model cannot spell %s, and so gets no help: %s", counted(len(foreign), "hotword"), some(foreign)
        )
    return spellings


def _spelling(phrase: str, tokenizer: Tokenizer) -> str | None:
    plain = " ".join(_folded(phrase).split())
    if not plain:
        return None
    for form in (phrase, phrase.lower(), phrase.upper(), plain, plain.upper()):
        if _is_spelt_by_pieces(form, tokenizer):
            return form
    return None


def _is_spelt_by_pieces(text: str, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer has pieces for all of the text, without cutting a character into bytes."""
    if tokenizer.unknown(text):
        return False
    return all("\N{REPLACEMENT CHARACTER}" not in tokenizer.decode([token]) for token in tokenizer.encode(text))
