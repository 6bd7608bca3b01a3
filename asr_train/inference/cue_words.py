"""Divides timed words anew, into those between which a cue or its line may end.

Models time a whole phrase of Thai as one word, and each character of Chinese. ICU's dictionaries know the real words.
"""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from asr_train.search.hypothesis import Word
from asr_train.text.scripts import join, mixed_units

_LONGEST_WORD = 30  # characters


class CueWord(NamedTuple):
    text: str
    start: float
    end: float
    follows_space: bool


def cue_words(words: Sequence[Word]) -> list[CueWord]:
    text = join(word.word for word in words)
    times = np.array([span for word in words for span in _character_times(word)])  # [characters, 2], without spaces
    found = []
    done = 0
    for phrase in text.split():
        for place, word in enumerate(_words_in(phrase)):
            own = times[done : done + len(word)]
            found.append(CueWord(word, float(own[0, 0]), float(own[:, 1].max()), follows_space=not place))
            done += len(word)
    return found


def text_of(words: Sequence[CueWord]) -> str:
    pieces = [f" {word.text}" if word.follows_space else word.text for word in words]
    return "".join(pieces).lstrip()


def _words_in(phrase: str) -> list[str]:
    """Cuts a text without spaces wherever both a word and a line may end, which is never inside a grapheme cluster."""
    if len(mixed_units(phrase)) < 2:
        return [phrase]
    from icu4py.breakers import CharacterBreaker, LineBreaker, WordBreaker

    def ends(breaker: Any) -> set[int]:
        return set(accumulate(map(len, breaker(phrase, "und"))))

    # Unicode's clusters leave out a few vowel signs of these scripts.
    marks = {place for place, character in enumerate(phrase) if unicodedata.category(character)[0] == "M"}
    cluster_ends = ends(CharacterBreaker) - marks
    cuts = cluster_ends & ends(WordBreaker) & ends(LineBreaker)
    for start, end in pairwise([0, *sorted(cuts)]):
        if len(mixed_units(phrase[start:end])) > _LONGEST_WORD:  # the dictionaries lack this language
            cuts |= cluster_ends.intersection(range(start + 1, end))
    return [phrase[start:end] for start, end in pairwise([0, *sorted(cuts)])]


def _character_times(word: Word) -> list[tuple[float, float]]:
    """The start and the end of each character but spaces. They share the time of their part, or else of the word."""
    parts = word.parts or [word._replace(start=0.0, end=word.end - word.start)]
    times: list[tuple[float, float]] = []
    for part in parts:
        edges = word.start + np.linspace(part.start, part.end, len("".join(part.word.split())) + 1)
        times += pairwise(edges.round(3).tolist())
    return times
