"""Splits an utterance at its pauses into segments of a few seconds, as Whisper writes them."""

from collections.abc import Sequence

import numpy as np

from asr_train.data.breaks import SHORTEST_SEGMENT, WHOLE_SEGMENT
from asr_train.longform.pauses import boundaries
from asr_train.search.hypothesis import Word
from asr_train.text.punctuation import belongs_to_the_word_before, ends_clause, is_only_marks

_LONG_SEGMENT = 8.0  # seconds; a longer one is split at a slight pause too
_CLEAR_PAUSE, _SLIGHT_PAUSE = 0.3, 0.1  # seconds; a mark that ends a clause counts as a slight pause


def segment_breaks(words: Sequence[Word], quiet: np.ndarray, seconds: float) -> list[tuple[int, float, float]]:
    """For each break: how many words come before it, when their segment ends, and when the next one starts."""
    spoken = [number for number, word in enumerate(words) if not is_only_marks(word.word)]
    places = boundaries([words[number] for number in spoken], quiet, seconds)[1:-1]
    candidates = []  # between two spoken words
    for last, following, place in zip(spoken, spoken[1:], places, strict=False):
        while last + 1 < following and belongs_to_the_word_before(words[last + 1].word):
            last += 1
        candidates.append((place.pause + _SLIGHT_PAUSE * ends_clause(words[last].word), last + 1, place))

    def within(start: float, end: float) -> list[tuple[int, float, float]]:
        inner = [each for each in candidates if min(each[2].end - start, end - each[2].start) >= SHORTEST_SEGMENT]
        if end - start <= WHOLE_SEGMENT or not inner:
            return []
        pause, count, place = max(inner)
        if pause < (_SLIGHT_PAUSE if end - start > _LONG_SEGMENT else _CLEAR_PAUSE) - 1e-6:
            return []
        return [*within(start, place.end), (count, place.end, place.start), *within(place.start, end)]

    return within(0, seconds)
