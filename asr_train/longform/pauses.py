"""Finds the pauses between timed words, and splits an utterance at them into segments such as Whisper writes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.audio.levels import FRAME, FRAME_SECONDS, ReadSamples, quiet_frames, runs
from asr_train.core.windows import WHOLE_SEGMENT
from asr_train.search.hypothesis import Word
from asr_train.text.scripts import belongs_to_the_word_before, ends_clause, is_only_marks

_BLOCK = 1500 * FRAME  # samples that are judged by their own levels, and all that is in memory

# In seconds.
SHORTEST_SEGMENT = 2.0
_LONG_SEGMENT = 8.0  # a longer one is split at a slight pause too
_CLEAR_PAUSE = 0.3
_SLIGHT_PAUSE = 0.1  # a mark that ends a clause counts as one
_MARGIN = 0.25  # of a pause, which stays with the speech beside it
_SLACK = 0.06  # by which a word's times may reach into a pause
_OTHER_SOUND = 2.0  # a longer gap between words may hold music or noise, which belongs to neither


class Boundary(NamedTuple):
    """The place between two words, in seconds."""

    end: float  # of a cut that ends here
    start: float  # of one that starts here
    pause: float


class _Candidate(NamedTuple):
    """A place at which a segment could end. The greatest is the best."""

    pause: float
    words_before: int
    boundary: Boundary


def quiet_spans(read: ReadSamples, total: int) -> np.ndarray:
    """[spans, 2]: where the audio seems to hold no speech, in seconds."""
    blocks = -(-total // _BLOCK)
    edges = np.linspace(0, total // FRAME, blocks + 1).astype(int) * FRAME
    quiet = [quiet_frames(read(start, end - start)) for start, end in pairwise(edges.tolist())]
    return runs(np.concatenate(quiet)) * FRAME_SECONDS


def boundaries(words: Sequence[Word], quiet: np.ndarray, seconds: float) -> list[Boundary]:
    """The boundary before each word, and the one after the last."""
    ends = [0.0] + [word.end for word in words]
    starts = [word.start for word in words] + [seconds]
    found = [_boundary(end, start, quiet) for end, start in zip(ends, starts, strict=True)]
    if words:  # the recording's own edges are as good as pauses, and no word may be clipped there
        first_start = min(found[0].start, words[0].start - _MARGIN)
        last_end = max(found[-1].end, words[-1].end + _MARGIN)
        found[0] = Boundary(0, max(first_start, 0), 1)
        found[-1] = Boundary(min(last_end, seconds), seconds, 1)
    return found


def _boundary(end: float, start: float, quiet: np.ndarray) -> Boundary:
    """The boundary in the longest quiet span between one word's `end` and the next one's `start`."""
    spans = quiet[quiet[:, 1].searchsorted(end - _SLACK, "right") : quiet[:, 0].searchsorted(start + _SLACK)]
    if len(spans):
        first, last = spans[np.diff(spans).argmax()].tolist()
    else:
        first = last = (end + start) / 2
    pause = last - first
    if start - end > _OTHER_SOUND + pause:
        return Boundary(end + 2 * _MARGIN, start - 2 * _MARGIN, start - end)
    middle = (first + last) / 2
    return Boundary(min(first + _MARGIN, middle), max(last - _MARGIN, middle), pause)


def segment_breaks(words: Sequence[Word], quiet: np.ndarray, seconds: float) -> list[tuple[int, float, float]]:
    """The breaks of an utterance: how many words come before each, when their segment ends and when the next starts."""
    spoken = [number for number, word in enumerate(words) if not is_only_marks(word.word)]
    between = boundaries([words[number] for number in spoken], quiet, seconds)[1:-1]
    candidates = []
    for last, following, boundary in zip(spoken, spoken[1:], between, strict=False):
        while last + 1 < following and belongs_to_the_word_before(words[last + 1].word):
            last += 1
        pause = boundary.pause
        if ends_clause(words[last].word):
            pause += _SLIGHT_PAUSE
        candidates.append(_Candidate(pause, last + 1, boundary))
    return _breaks_within(0, seconds, candidates)


def _breaks_within(start: float, end: float, candidates: list[_Candidate]) -> list[tuple[int, float, float]]:
    """Splits a segment at its best pause, and then both sides in turn."""
    inner = [
        each for each in candidates if min(each.boundary.end - start, end - each.boundary.start) >= SHORTEST_SEGMENT
    ]
    if end - start <= WHOLE_SEGMENT or not inner:
        return []
    pause, words_before, boundary = max(inner)
    needed = _SLIGHT_PAUSE if end - start > _LONG_SEGMENT else _CLEAR_PAUSE
    if pause < needed - 1e-6:
        return []
    before = _breaks_within(start, boundary.end, candidates)
    after = _breaks_within(boundary.start, end, candidates)
    return [*before, (words_before, boundary.end, boundary.start), *after]
