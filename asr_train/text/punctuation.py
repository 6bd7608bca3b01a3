"""What the punctuation around a word says about cutting there."""

import re
import unicodedata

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
