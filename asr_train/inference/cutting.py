"""Cuts a recording where its transcript and the words that a model heard agree, and says what is left over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.core.errors import UserError
from asr_train.inference.matching import Joint, Side, matched_runs
from asr_train.longform.pauses import Boundary, boundaries
from asr_train.search.hypothesis import Word
from asr_train.text.scripts import belongs_to_the_word_before, ends_clause, ends_sentence, join, romanised, word_spans

# Starting or ending a stretch without a match costs this on each side, and less at a pause or a sentence's end.
_EDGE_COST = 40
_EDGE_BONUS = 25
_CLEAR_PAUSE = 0.4  # seconds
_SHORTEST_CUT = 0.3  # seconds
_SHORTEST_PART = 2.0  # seconds, when a cut that is short enough already is split


@dataclass(frozen=True)
class Limits:
    max_seconds: float = 15.0
    min_confidence: float = 0.5

    def __post_init__(self) -> None:
        if not self.max_seconds > 0:
            raise UserError(f"max_seconds is {self.max_seconds}, but must be above 0.")
        if not 0 <= self.min_confidence <= 1:
            raise UserError(f"min_confidence is {self.min_confidence}, but must be from 0 to 1.")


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
    """Cuts a recording of so many seconds, given its transcript, the model's timed words and its quiet spans."""
    words = [text[start:end] for start, end in pairwise(_word_starts(text))]  # with the space and marks after each
    timed = [word for word in heard if romanised(word.word)]
    places = boundaries(timed, quiet, seconds)
    marks = [1.0] + [_mark(word) for word in words]  # how clearly the text breaks before each word
    marks[-1] = 1.0
    runs = matched_runs(
        Side([romanised(word) for word in words], _edge_costs(marks)),
        Side([romanised(word.word) for word in timed], _edge_costs([place.pause / _CLEAR_PAUSE for place in places])),
    )
    parts = [part for run in runs for part in _parts(run, places, marks, limits.max_seconds)]
    kept = []
    left_out = []

    def leave_out(since: Joint, until: Joint) -> None:
        unmatched_text = "".join(words[since.reference : until.reference])
        unmatched_speech = [word.word for word in timed[since.hypothesis : until.hypothesis]]
        if unmatched_text or unmatched_speech:
            start = round(places[since.hypothesis].end, 3)
            end = round(places[until.hypothesis].start, 3)
            left_out.append(LeftOut(start, end, _plain(unmatched_text), join(unmatched_speech)))

    last = Joint(0, 0, 0, 0)
    for part in parts:
        start = places[part[0].hypothesis].start
        end = places[part[-1].hypothesis].end
        errors = sum(joint.errors for joint in part[1:])
        letters = sum(joint.letters for joint in part[1:])
        confidence = 1 - errors / letters
        if confidence >= limits.min_confidence and _SHORTEST_CUT <= end - start <= limits.max_seconds:
            leave_out(last, part[0])
            cut_text = "".join(words[part[0].reference : part[-1].reference])
            kept.append(Cut(round(start, 3), round(end, 3), _plain(cut_text), round(confidence, 3)))
            last = part[-1]
    leave_out(last, Joint(len(words), len(timed), 0, 0))
    return Cuts(kept, left_out)


def _word_starts(text: str) -> list[int]:
    """Returns where each word starts, and then the text's end.

    Marks without a sound stay with the word before them, unless they open something.
    """
    starts: list[int] = []
    awaits_a_sound = False  # the last word has only marks so far
    for start, end in word_spans(text):
        has_sound = bool(romanised(text[start:end]))
        closes_a_word = bool(starts) and not has_sound and belongs_to_the_word_before(text[start:end])
        if not (awaits_a_sound or closes_a_word):
            starts.append(start)
            awaits_a_sound = True
        if has_sound:
            awaits_a_sound = False
    if awaits_a_sound:
        starts.pop()
    return [*starts, len(text)]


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
    starts = np.array([places[joint.hypothesis].start for joint in run])
    ends = np.array([places[joint.hypothesis].end for joint in run])
    pauses = np.array([places[joint.hypothesis].pause for joint in run])
    breaks = np.array([marks[joint.reference] for joint in run])
    # A word that only one side has, or that is misheard, may belong on either side of a pause.
    doubts = np.array([joint.errors / max(joint.letters, 1) for joint in run])
    certainty = (1 - np.maximum(doubts, np.roll(doubts, -1))).clip(0.05)
    fitness = certainty * (np.minimum(pauses, 1) + 0.02) * (1 + breaks)
    waiting = [(0, len(run) - 1)]
    while waiting:
        first, last = waiting.pop()
        inner = np.arange(first + 1, last)
        shorter = np.minimum(ends[inner] - starts[first], ends[last] - starts[inner])
        merit = fitness[inner] * (shorter / _SHORTEST_PART).clip(0, 1) ** 2
        if ends[last] - starts[first] <= longest:
            merit[(merit < _CLEAR_PAUSE) | (shorter < _SHORTEST_PART)] = 0
        if merit.any():
            cut = int(inner[merit.argmax()])
            waiting += [(cut, last), (first, cut)]
        else:
            yield run[first : last + 1]
