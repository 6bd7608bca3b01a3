"""Cuts a recording where its transcript and the words that a model heard agree, and says what is left over."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.longform.pauses import Boundary, boundaries
from asr_train.search.hypothesis import Word
from asr_train.text.punctuation import belongs_to_the_word_before, ends_clause, ends_sentence
from asr_train.text.scripts import join, word_spans
from asr_train.text.sounds import romanised
from asr_train.tools.matching import Joint, Side, matched_runs

# Starting or ending a stretch without a match costs this on each side, and less at a pause or a sentence's end.
_EDGE_COST = 40
_EDGE_BONUS = 25
_CLEAR_PAUSE = 0.4  # seconds
_SHORTEST_CUT, _SHORTEST_PART = 0.3, 2.0  # seconds; no part of a cut that is short enough already is under the second


class Limits(NamedTuple):
    max_seconds: float = 15.0
    min_confidence: float = 0.5


class Cut(NamedTuple):
    start: float
    end: float
    text: str
    confidence: float  # the share of letters on which the transcript and the model agree


class LeftOut(NamedTuple):
    """A stretch between two cuts. Either of its texts may be empty."""

    start: float
    end: float
    text: str  # of the transcript
    heard: str


class Cuts(NamedTuple):
    kept: list[Cut]
    left_out: list[LeftOut]


def cut_recording(text: str, heard: Sequence[Word], quiet: np.ndarray, seconds: float, limits: Limits) -> Cuts:
    starts = _word_starts(text)
    written = [text[start:end] for start, end in pairwise(starts)]  # each with the space and marks after it
    heard = [word for word in heard if romanised(word.word)]
    places = boundaries(heard, quiet, seconds)
    marks = [1.0, *map(_mark, written[:-1]), 1.0][: len(written) + 1]
    matched = matched_runs(
        Side([romanised(each) for each in written], _edge_costs(marks)),
        Side([romanised(each.word) for each in heard], _edge_costs([each.pause / _CLEAR_PAUSE for each in places])),
    )
    kept = []
    left_out = []
    last = Joint(0, 0, 0, 0)

    def leave_out(until: Joint) -> None:
        own = "".join(written[last.written : until.written])
        words = heard[last.heard : until.heard]
        if own or words:
            start = places[last.heard].end
            end = places[until.heard].start
            left_out.append(LeftOut(round(start, 3), round(end, 3), _plain(own), join(each.word for each in words)))

    for part in (each for run in matched for each in _parts(run, places, marks, limits.max_seconds)):
        start = places[part[0].heard].start
        end = places[part[-1].heard].end
        confidence = 1 - sum(each.errors for each in part[1:]) / sum(each.letters for each in part[1:])
        if confidence >= limits.min_confidence and _SHORTEST_CUT <= end - start <= limits.max_seconds:
            leave_out(part[0])
            own = "".join(written[part[0].written : part[-1].written])
            kept.append(Cut(round(start, 3), round(end, 3), _plain(own), round(confidence, 3)))
            last = part[-1]
    leave_out(Joint(len(written), len(heard), 0, 0))
    return Cuts(kept, left_out)


def _word_starts(text: str) -> list[int]:
    """And the end of the text. Marks without a sound stay with the word before them, unless they open something."""
    starts: list[int] = []
    is_open = False
    for start, end in word_spans(text):
        has_sound = bool(romanised(text[start:end]))
        if not (is_open or (starts and belongs_to_the_word_before(text[start:end]) and not has_sound)):
            starts.append(start)
            is_open = True
        is_open &= not has_sound
    return [*starts[: len(starts) - is_open], len(text)]


def _mark(word: str) -> float:
    if ends_sentence(word.rstrip()):
        return 1.0
    if "\n" in word or ends_clause(word.rstrip()):
        return 0.5
    return 0.0


def _edge_costs(clearness: Sequence[float]) -> list[int]:
    return [round(_EDGE_COST - _EDGE_BONUS * min(each, 1)) for each in clearness]


def _plain(text: str) -> str:
    return join(" ".join(line.split()) for line in text.splitlines())


def _parts(run: list[Joint], places: list[Boundary], marks: list[float], longest: float) -> Iterator[list[Joint]]:
    """Splits at the clearest pause, again and again, while a part is too long or has a clear pause well within it."""
    starts, ends, pauses = (
        np.array([getattr(places[each.heard], name) for each in run]) for name in ("start", "end", "pause")
    )
    # A word that only one side has, or that is misheard, may belong on either side of a pause.
    doubts = np.array([each.errors / max(each.letters, 1) for each in run])
    certainty = (1 - np.maximum(doubts, np.roll(doubts, -1))).clip(0.05)
    fitness = certainty * (np.minimum(pauses, 1) + 0.02) * (1 + np.array([marks[each.written] for each in run]))
    waiting = [(0, len(run) - 1)]
    while waiting:
        first, last = waiting.pop()
        inner = np.arange(first + 1, last)
        shorter = np.minimum(ends[inner] - starts[first], ends[last] - starts[inner])
        own = fitness[inner] * (shorter / _SHORTEST_PART).clip(0, 1) ** 2
        if ends[last] - starts[first] <= longest:
            own *= (own >= _CLEAR_PAUSE) & (shorter >= _SHORTEST_PART)
        if own.any():
            cut = int(inner[own.argmax()])
            waiting += [(cut, last), (first, cut)]
        else:
            yield run[first : last + 1]
