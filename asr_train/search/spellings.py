"""Rewrites the phrases of a transcript that sound like a glossary's terms. Exports copy this file."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from asr_train.search.hypothesis import Word
from asr_train.text.scripts import is_only_marks, word_spans

_POSSESSIVES = ("'s", "’s")


class _Match(NamedTuple):
    first: int  # among the units
    last: int
    term: str  # with the marks that stood around the phrase


class Speller:
    def __init__(self, spellings: Mapping[str, str]) -> None:
        """`spellings` has the term for each phrase. Case and hyphens do not count in a phrase."""
        self.terms = {_folded(phrase): term for phrase, term in spellings.items()}
        self.abbreviations = {_folded(word) for phrase in spellings for word in phrase.split()[:-1] if word[-1] == "."}
        self.beginnings = {phrase[:end] for phrase in self.terms for end in range(1, len(phrase))}

    def text(self, text: str) -> str:
        spans = word_spans(text)
        for first, last, term in reversed(list(self._matches([text[start:end] for start, end in spans]))):
            text = text[: spans[first][0]] + term + text[spans[last][1] :]
        return text

    def words(self, words: Sequence[Word]) -> list[Word]:
        """The words of a phrase become one, with the time of them all."""
        result = list(words)
        for first, last, term in reversed(list(self._matches([word.word for word in words]))):
            confidence = min(word.confidence for word in words[first : last + 1])
            result[first : last + 1] = [Word(term, words[first].start, words[last].end, confidence)]
        return result

    def _matches(self, units: Sequence[str]) -> Iterator[_Match]:
        first = 0
        while self.terms and first < len(units):
            match = self._longest(units, first)
            if match:
                yield match
                first = match.last
            first += 1

    def _longest(self, units: Sequence[str], first: int) -> _Match | None:
        opening = _apart(units[first])[0]
        phrase: tuple[str, ...] = ()
        match = None
        for last in range(first, len(units)):
            _, letters, closing = _apart(units[last])
            owner = phrase + _folded(letters[:-2]) if letters.endswith(_POSSESSIVES) else None
            phrase += _folded(letters)
            if letters and phrase in self.terms:
                match = _Match(first, last, opening + self.terms[phrase] + closing)
            elif owner is not None and owner in self.terms:
                match = _Match(first, last, opening + self.terms[owner] + letters[-2:] + closing)
            is_a_break = closing and not (closing == "." and _folded(letters) in self.abbreviations)
            if is_a_break or not letters or phrase not in self.beginnings:
                break
        return match


def _apart(unit: str) -> tuple[str, str, str]:
    """The marks before a word, the word, and the marks after it."""
    places = [place for place, character in enumerate(unit) if not is_only_marks(character)]
    if not places:
        return "", "", unit
    return unit[: places[0]], unit[places[0] : places[-1] + 1], unit[places[-1] + 1 :]


def _folded(phrase: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFC", phrase).replace("’", "'").replace("-", " ").casefold()
    return tuple(filter(None, (_apart(text[start:end])[1] for start, end in word_spans(text))))
