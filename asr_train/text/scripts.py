"""Scripts that are written without spaces between their words."""

import re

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
NEEDLESS_SPACE = re.compile(f"(?<=[{_CHINESE_AND_JAPANESE}])\\s+(?=[{_CHINESE_AND_JAPANESE}])")


def join(texts: list[str]) -> str:
    """Joins texts with a space, except between two Chinese or Japanese characters."""
    joined = ""
    for text in filter(None, texts):
        joined += text if not joined or NEEDLESS_SPACE.search(f"{joined[-1]} {text[0]}") else f" {text}"
    return joined


def is_a_word(character: str) -> bool:
    return _WORD_OF_ITS_OWN.fullmatch(character) is not None


def words_of(text: str) -> list[str]:
    """Each Chinese or Japanese character is a word of its own. `join` puts them together again."""
    return _WORD_OF_ITS_OWN.sub(r" \g<0> ", text).split()


def mixed_units(text: str) -> list[str]:
    """Characters in every script without spaces, and words in the others."""
    return _UNIT_OF_ITS_OWN.sub(r" \g<0> ", text).split()
