"""Finds the pause at each boundary between the words that a model heard."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from asr_train.audio.levels import FRAME, FRAME_SECONDS, quiet_frames, runs
from asr_train.audio.segmentation import ReadSamples
from asr_train.search.hypothesis import Word

_BLOCK = 1500 * FRAME  # is judged by its own levels, and is all that is in memory
_MARGIN = 0.25  # seconds of a pause that stay with the speech beside it
_SLACK = 0.06  # seconds by which a word's times may reach into a pause
_OTHER_SOUND = 2.0  # a longer gap between words may hold music or noise, which belongs to neither


class Boundary(NamedTuple):
    end: float  # of a cut that ends here
    start: float  # of one that starts here
    pause: float  # seconds


def quiet_spans(read: ReadSamples, total: int) -> np.ndarray:
    """[spans, 2], in seconds."""
    edges = np.linspace(0, total // FRAME, -(-total // _BLOCK) + 1).astype(int) * FRAME
    quiet = [quiet_frames(read(start, end - start)) for start, end in pairwise(edges.tolist())]
    return runs(np.concatenate(quiet)) * FRAME_SECONDS


def boundaries(words: Sequence[Word], quiet: np.ndarray, seconds: float) -> list[Boundary]:
    """Before each word, and after the last."""
    found = []
    for end, start in zip([0, *(word.end for word in words)], [*(word.start for word in words), seconds], strict=True):
        within = quiet[quiet[:, 1].searchsorted(end - _SLACK, "right") : quiet[:, 0].searchsorted(start + _SLACK)]
        first, last = within[np.diff(within).argmax()].tolist() if len(within) else [(end + start) / 2] * 2
        pause = last - first
        middle = (first + last) / 2
        if start - end > _OTHER_SOUND + pause:
            found.append(Boundary(end + 2 * _MARGIN, start - 2 * _MARGIN, start - end))
        else:
            found.append(Boundary(min(first + _MARGIN, middle), max(last - _MARGIN, middle), pause))
    if words:  # the recording's own edges are as good as pauses, and no word may be clipped there
        found[0] = Boundary(0, max(min(found[0].start, words[0].start - _MARGIN), 0), 1)
        found[-1] = Boundary(min(max(found[-1].end, words[-1].end + _MARGIN), seconds), seconds, 1)
    return found
