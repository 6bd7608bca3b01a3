"""Decodes again, in two parts, each clip on which a decoder looped or reached its token limit."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asr_train.audio.levels import quietest
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.transcriber import Observer, Transcriber
from asr_train.inference.transcript import Transcript, in_a_row
from asr_train.models.contract import Forward

_SHORTEST = SAMPLE_RATE  # such a clip is not cut, since nobody says in one second what counts as a loop


class _Clip(NamedTuple):
    row: Row
    samples: Tensor


def transcribe_with_retries(
    batch: Batch, transcriber: Transcriber, forward: Forward, observer: Observer | None = None
) -> list[Transcript]:
    """Transcribes each row. A transcript that has failed gives way to those of two parts, which may be cut in turn.

    A model that reads windows is left to its window decoder, which has timestamps to go by.
    """
    found = forward(partial(transcriber.of_batch, observer=observer), batch)
    if transcriber.long_form or not any(each.has_failed for each in found):
        return found
    audio = [batch.waveforms[place, : row.samples].cpu() for place, row in enumerate(batch.rows)]
    clips = list(map(_Clip, batch.rows, audio))
    budget = len(clips) * _cost(clips, transcriber)
    return _retried(clips, found, transcriber, forward, budget)


def _retried(
    clips: list[_Clip], found: list[Transcript], transcriber: Transcriber, forward: Forward, budget: int
) -> list[Transcript]:
    """Decodes the parts in batches that cost no more than `budget`, so that they need no more memory than the first."""
    failed = [place for place, each in enumerate(found) if each.has_failed and clips[place].row.samples > _SHORTEST]
    found = [each._replace(has_failed=False) for each in found]  # nothing more can be done for the others
    if not failed:
        return found
    parts = [part for place in failed for part in _cut_in_two(clips[place])]
    size = max(budget // _cost(parts, transcriber), 1)
    of_parts: list[Transcript] = []
    for first in range(0, len(parts), size):
        rows, audio = zip(*parts[first : first + size], strict=True)
        of_parts += forward(transcriber.of_batch, Batch.of(list(audio), list(rows)))
    of_parts = _retried(parts, of_parts, transcriber, forward, budget)

    with_words = transcriber.timing_head is not None
    for number, place in enumerate(failed):
        cut = parts[2 * number].row.samples / SAMPLE_RATE
        halves = [(0.0, of_parts[2 * number]), (cut, of_parts[2 * number + 1])]
        found[place] = in_a_row(halves, with_words, with_segments=False)
    return found


def _cut_in_two(clip: _Clip) -> list[_Clip]:
    """The parts before and after the quietest moment of the middle third."""
    row, samples = clip
    cut = quietest(samples.numpy(), row.samples // 3, 2 * row.samples // 3)
    return [_Clip(replace(row, samples=len(part)), part) for part in (samples[:cut], samples[cut:])]


def _cost(clips: list[_Clip], transcriber: Transcriber) -> int:
    """What each of these clips costs in a batch, which is padded to the longest."""
    return int(transcriber.model.cost(np.array([clip.row.samples for clip in clips])).max())
