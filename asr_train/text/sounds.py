"""Spells any script in Latin letters, so that two spellings of the same sounds can be compared."""

import re
import unicodedata

from anyascii import anyascii

_NO_SOUND = re.compile("[^a-z0-9]+")


def romanised(text: str) -> str:
    """Without case, spaces or punctuation. Simplified and traditional Chinese become the same syllables."""
    spoken = (each for each in unicodedata.normalize("NFKC", text) if unicodedata.category(each)[0] in "LMN")
    return _NO_SOUND.sub("", anyascii("".join(spoken)).lower())
