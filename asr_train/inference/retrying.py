"""Decodes again, in two parts, each clip on which a decoder looped or reached its token limit."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asr_train.audio.levels import part_of, quietest
from asr_train.audio.speech import has_speech
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.evaluation import LongClip
from asr_train.inference.languages import with_language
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
    parts = [part for place in failed for part in _cut_in_two(_in_its_language(clips[place], transcriber, forward))]
    with_words = transcriber.timing_head is not None
    of_parts = [in_a_row([], with_words, with_segments=False)] * len(parts)
    spoken = list(range(len(parts)))
    if transcriber.config.detects_speech:  # a loop often starts where the speech has ended
        spoken = [number for number in spoken if has_speech(parts[number].samples.numpy())]
    size = max(budget // _cost(parts, transcriber), 1)
    for first in range(0, len(spoken), size):
        numbers = spoken[first : first + size]
        batch = Batch.of([parts[number].samples for number in numbers], [parts[number].row for number in numbers])
        for number, transcript in zip(numbers, forward(transcriber.of_batch, batch), strict=True):
            of_parts[number] = transcript
    of_parts = _retried(parts, of_parts, transcriber, forward, budget)

    for number, place in enumerate(failed):
        cut = parts[2 * number].row.samples / SAMPLE_RATE
        halves = [(0.0, of_parts[2 * number]), (cut, of_parts[2 * number + 1])]
        found[place] = in_a_row(halves, with_words, with_segments=False)
    return found


def _in_its_language(clip: _Clip, transcriber: Transcriber, forward: Forward) -> _Clip:
    """The clip with the language of its longest part, if that must be detected. A short half could be misjudged."""
    whole = LongClip(clip.row, partial(part_of, clip.samples.numpy()))
    parts = transcriber.detector(forward).parts(whole, [(0, clip.row.samples)])
    longest = max(parts, key=lambda part: part.end - part.start)
    return clip._replace(row=with_language(clip.row, longest.language))


def _cut_in_two(clip: _Clip) -> list[_Clip]:
    """The parts before and after the quietest moment of the middle third."""
    row, samples = clip
    cut = quietest(samples.numpy(), row.samples // 3, 2 * row.samples // 3)
    return [_Clip(replace(row, samples=len(part)), part) for part in (samples[:cut], samples[cut:])]


def _cost(clips: list[_Clip], transcriber: Transcriber) -> int:
    """What each of these clips costs in a batch, which is padded to the longest."""
    return int(transcriber.model.cost(np.array([clip.row.samples for clip in clips])).max())
