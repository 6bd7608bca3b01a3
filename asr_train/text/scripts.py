"""Scripts that are written without spaces between their words."""

import re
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
NEEDLESS_SPACE = re.compile(f"(?<=[{_CHINESE_AND_JAPANESE}])\\s+(?=[{_CHINESE_AND_JAPANESE}])")


def join(texts: Iterable[str]) -> str:
    """Joins texts with a space, except within Chinese or Japanese."""
    parts: list[str] = []
    for text in filter(None, texts):
        is_tight = not parts or (takes_no_space(parts[-1][-1]) and takes_no_space(text[0]))
        parts.append(text if is_tight else f" {text}")
    return "".join(parts)


def takes_no_space(character: str) -> bool:
    return _WITHOUT_SPACE.fullmatch(character) is not None


def is_a_word(character: str) -> bool:
    return _WORD_OF_ITS_OWN.fullmatch(character) is not None


def words_of(text: str) -> list[str]:
    """Each Chinese or Japanese character is a word of its own. `join` puts them together again."""
    return _UNIT.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each of `words_of(text)` starts and ends."""
    return [found.span() for found in _UNIT.finditer(text)]


def mixed_units(text: str) -> list[str]:
    """Characters in every script without spaces, and words in the others."""
    return _UNIT_OF_ITS_OWN.sub(r" \g<0> ", text).split()
