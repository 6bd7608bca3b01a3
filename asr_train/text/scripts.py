"""Words in any script: where they and their sentences end, and their sounds in Latin letters."""

import re
import unicodedata
from collections.abc import Iterable

_CHINESE_AND_JAPANESE = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# Most of these put spaces between phrases, so their spaces are left as they are.
_OTHERS = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u0f00-\u0fff"  # Tibetan
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff\u19e0-\u19ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # the Tai scripts
    "\u1a00-\u1a1f\u1b00-\u1b7f\ua980-\ua9df"  # Lontara, Balinese and Javanese
    "\ua000-\ua4cf"  # Yi
    "\u3005-\u3007\u3100-\u312f\u31a0-\u31bf\u31f0-\u31ff\uff66-\uff9f"  # Han signs, Bopomofo and rarer kana
)
_WORD_OF_ITS_OWN = re.compile(f"[{_CHINESE_AND_JAPANESE}]")
_UNIT_OF_ITS_OWN = re.compile(f"[{_CHINESE_AND_JAPANESE}{_OTHERS}]")
_WIDE_PUNCTUATION = "\u3001-\u3003\u3008-\u301f\uff01-\uff0f\uff1a-\uff1f"  # which has its own space
_WITHOUT_SPACE = re.compile(f"[{_CHINESE_AND_JAPANESE}{_WIDE_PUNCTUATION}]")
_UNIT = re.compile(f"[{_CHINESE_AND_JAPANESE}]|[^\\s{_CHINESE_AND_JAPANESE}]+")
_NO_SOUND = re.compile("[^a-z0-9]+")
NEEDLESS_SPACE = re.compile(f"(?<=[{_CHINESE_AND_JAPANESE}])\\s+(?=[{_CHINESE_AND_JAPANESE}])")


def join(texts: Iterable[str]) -> str:
    """Joins texts with a space, except within Chinese or Japanese."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and not (takes_no_space(parts[-1][-1]) and takes_no_space(text[0])):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)


def takes_no_space(character: str) -> bool:
    return _WITHOUT_SPACE.fullmatch(character) is not None


def is_a_word(character: str) -> bool:
    return _WORD_OF_ITS_OWN.fullmatch(character) is not None


def words_of(text: str) -> list[str]:
    """The words of a text, of which each Chinese or Japanese character is one. `join` puts them together again."""
    return _UNIT.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """The start and the end of each of `words_of(text)`."""
    return [found.span() for found in _UNIT.finditer(text)]


def mixed_units(text: str) -> list[str]:
    """Characters in every script without spaces, and words in the others."""
    return _UNIT_OF_ITS_OWN.sub(r" \g<0> ", text).split()


def romanised(text: str) -> str:
    """The text in Latin letters without case, spaces or punctuation, so that spellings of a sound can be compared.

    Simplified and traditional Chinese become the same syllables.
    """
    from anyascii import anyascii  # exports copy this file, and do without that package

    spoken = (each for each in unicodedata.normalize("NFKC", text) if unicodedata.category(each)[0] in "LMN")
    return _NO_SOUND.sub("", anyascii("".join(spoken)).lower())


_CLOSERS = "\"'»”’)\\]」』）"
_SENTENCE_END = re.compile(f"[.?!…。？！؟۔।॥።։][{_CLOSERS}]*$")
_CLAUSE_END = re.compile(f"[,;:—，、；：،؛፣][{_CLOSERS}]*$")


def ends_sentence(text: str) -> bool:
    return _SENTENCE_END.search(text[-8:]) is not None


def ends_clause(text: str) -> bool:
    return ends_sentence(text) or _CLAUSE_END.search(text[-8:]) is not None


def is_only_marks(text: str) -> bool:
    """Whether it holds only marks that are not spoken."""
    return all(unicodedata.category(character)[0] in "PZ" and character not in "%‰&#@/§％" for character in text)


def opens(text: str) -> bool:
    """Whether it starts with an opening bracket or quote."""
    return unicodedata.category(text[0]) in ("Ps", "Pi")


def belongs_to_the_word_before(word: str) -> bool:
    """Whether it starts with a mark that no line may start with, as in Chinese or before a French question mark."""
    return unicodedata.category(word[0]) in ("Pe", "Pf") or ends_clause(word[0])
