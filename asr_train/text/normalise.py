"""Text normalisation. A model uses the same settings in training and in scoring."""

import re
import sys
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

from asr_train.core.errors import UserError, suggest
from asr_train.text.invisible import JOINERS, without_invisible
from asr_train.text.scripts import NEEDLESS_SPACE

_APOSTROPHE_OUTSIDE_A_WORD = re.compile(r"(?<!\w)'|'(?!\w)")
# These languages have a dotted and a dotless i, each in both cases.
_HAS_TWO_IS = re.compile(r"(?:tr|tur|turkish|az|aze|azj|azerbaijani|crh|gag)(?:[-_].*)?", re.IGNORECASE)
_TWO_IS = {"lower": str.maketrans("Iİ", "ıi"), "upper": str.maketrans("ıi", "Iİ")}


@dataclass(frozen=True)
class Normaliser:
    unicode: Literal["NFC", "NFKC"] = "NFC"
    case: Literal["keep", "lower", "upper"] = "keep"
    remove_punctuation: bool = False
    # Whose rules change the case of a text that names no language of its own. With None, no language's ever do.
    language: str | None = "auto"

    def __call__(self, text: str, language: str | None = None) -> str:
        text = unicodedata.normalize(self.unicode, without_invisible(text))
        if self.case != "keep":
            if self.language and _HAS_TWO_IS.fullmatch(language or self.language):
                text = text.translate(_TWO_IS[self.case])
            text = text.lower() if self.case == "lower" else text.upper()
            text = unicodedata.normalize(self.unicode, text)  # a letter may compose with its accent in one case only
        if self.remove_punctuation:
            text = _APOSTROPHE_OUTSIDE_A_WORD.sub(" ", text.translate(_punctuation()))
            text = NEEDLESS_SPACE.sub("", text)
        return " ".join(text.split())

    def assuming(self, language: str | None) -> Self:
        """A copy with a model's or a command's language, unless it has one."""
        if language and self.language == "auto":
            return replace(self, language=language)
        return self


class EnglishNormaliser(Normaliser):
    """Whisper's normaliser, which also unifies numbers, contractions and spellings, and drops fillers and asides."""

    def __call__(self, text: str, language: str | None = None) -> str:
        return " ".join(_whispers_normaliser()(super().__call__(text)).split())


@cache
def _whispers_normaliser() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    return EnglishTextNormalizer()


@cache
def _punctuation() -> dict[int, str]:
    """A `str.translate` table that turns punctuation other than apostrophes into spaces.

    It goes by Unicode category, so that the vowel signs and joiners of non-Latin scripts are kept.
    """
    last = min(sys.maxunicode, 0x1FFFF)
    table = {code: " " for code in range(last) if unicodedata.category(chr(code)).startswith("P")}
    return table | {ord("'"): "'", ord("’"): "'"}


NAMED = {
    "none": Normaliser(),
    "lower": Normaliser(case="lower"),
    "basic": Normaliser("NFKC", "lower", True),
    "english": EnglishNormaliser(),
}


def named_normaliser(name: str) -> Normaliser:
    if name not in NAMED:
        raise UserError(f"There is no normaliser '{name}'. {suggest(str(name), NAMED)}")
    return NAMED[name]


# Joiners and the Arabic tatweel only shape letters, and U+02BC is an apostrophe that Unicode counts as a letter.
_TYPOGRAPHY = str.maketrans("\u02bc", "'", JOINERS + "\u0640")


def plain_text(text: str, language: str | None = None) -> str:
    """The text as the plain rates count it: without case, punctuation, and what only shapes its letters."""
    return NAMED["basic"](without_invisible(text).translate(_TYPOGRAPHY), language)


def name_of(normaliser: Normaliser) -> str:
    """Its name in `NAMED`, or else its settings."""
    for name, named in NAMED.items():
        if named == replace(normaliser, language="auto"):
            return name
    return ",".join(f"{key}={value}" for key, value in vars(normaliser).items() if key != "language")
