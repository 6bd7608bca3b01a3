"""Text normalisation. A model uses the same settings in training and in scoring."""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Literal

_APOSTROPHE_OUTSIDE_A_WORD = re.compile(r"(?<!\w)'|'(?!\w)")


@dataclass(frozen=True)
class Normaliser:
    unicode: Literal["NFC", "NFKC"] = "NFC"
    case: Literal["keep", "lower", "upper"] = "keep"
    remove_punctuation: bool = False

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize(self.unicode, text)
        if self.case != "keep":
            text = text.lower() if self.case == "lower" else text.upper()
        if self.remove_punctuation:
            text = _APOSTROPHE_OUTSIDE_A_WORD.sub(" ", text.translate(_punctuation()))
            text = _SPACE_BETWEEN_UNSPACED.sub("", text)
        return " ".join(text.split())


# Chinese and Japanese are written without spaces, so removing punctuation must not leave a space behind.
UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")
_SPACE_BETWEEN_UNSPACED = re.compile(f"(?<=[{UNSPACED_SCRIPTS}])\\s+(?=[{UNSPACED_SCRIPTS}])")


@cache
def _punctuation() -> dict[int, str]:
    """A `str.translate` table that turns punctuation other than apostrophes into spaces.

    It goes by Unicode category, so that the vowel signs and joiners of non-Latin scripts are kept.
    """
    last = min(sys.maxunicode, 0x1FFFF)
    table = {code: " " for code in range(last) if unicodedata.category(chr(code)).startswith("P")}
    return table | {ord("'"): "'", ord("’"): "'"}


def join(texts: list[str]) -> str:
    """Joins texts with a space, except between two Chinese or Japanese characters."""
    joined = ""
    for text in filter(None, texts):
        joined += text if not joined or _SPACE_BETWEEN_UNSPACED.search(f"{joined[-1]} {text[0]}") else f" {text}"
    return joined


def is_unspaced(character: str) -> bool:
    return _UNSPACED.fullmatch(character) is not None


def mixed_units(text: str) -> list[str]:
    """Splits a text into words, with each Chinese or Japanese character as a word of its own."""
    return _UNSPACED.sub(r" \g<0> ", text).split()


NAMED = {"none": Normaliser(), "lower": Normaliser(case="lower"), "basic": Normaliser("NFKC", "lower", True)}


def name_of(normaliser: Normaliser) -> str:
    settings = ",".join(f"{key}={value}" for key, value in vars(normaliser).items())
    return next((name for name, named in NAMED.items() if named == normaliser), settings)
