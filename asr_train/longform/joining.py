"""Makes a training window's audio and transcript from its parts. This runs in the loader's workers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from asr_train.core.batch import Row
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.core.windows import TimedTokens, WindowTranscript
from asr_train.data.sampling.requests import ClipRequest

_SOFTEST_NOISE = -90  # dB of full scale
_LOUDEST_NOISE = -30


def window_request(row: Row, parts: Sequence[ClipRequest], tail: ClipRequest | None) -> ClipRequest:
    """A request for the parts in a row. The start of `tail` fills the rest of the window."""
    pieces = list(parts)
    if tail:
        # Without IDs it is not reported if it cannot be read. The window that holds it whole does that.
        unnamed = replace(tail.row, window=_transcript(tail.row)._replace(ids=()))
        pieces.append(tail._replace(row=unnamed))
    return ClipRequest(row, parts=tuple(pieces), join=partial(_joined, row, parts, tail))


def _joined(
    row: Row, parts: Sequence[ClipRequest], tail: ClipRequest | None, audio: Sequence[np.ndarray | None]
) -> tuple[Row, np.ndarray] | None:
    """The window's row and samples. A part whose audio could not be read is left out, with its text."""
    if not parts:
        return row, _room_noise(row.samples, row.seed)
    segments: list[TimedTokens] = []
    ids: list[str] = []
    pieces = []
    length = 0
    for part, samples in zip(parts, audio, strict=False):
        if samples is None:
            continue
        offset = length / SAMPLE_RATE
        for start, end, tokens in _transcript(part.row).segments:
            segments.append(TimedTokens(offset + start, offset + (end or start), tokens))
        ids += part.row.ids
        pieces.append(samples)
        length += len(samples)
    if not pieces:
        return None

    tail_samples = audio[-1]
    if tail and tail_samples is not None and len(pieces) == len(parts) and segments:
        pieces.append(tail_samples[: row.samples - length])
        for segment in _transcript(tail.row).segments[:1]:
            start = length / SAMPLE_RATE + segment.start
            if start * SAMPLE_RATE < row.samples:
                segments.append(TimedTokens(start, None, ()))

    window = _transcript(row)._replace(segments=segments, ids=ids, samples=length)
    samples = np.concatenate(pieces)
    tokens = [token for segment in segments for token in segment.tokens]
    return replace(row, samples=len(samples), tokens=tokens, window=window), samples


def _transcript(row: Row) -> WindowTranscript:
    assert row.window is not None
    return row.window


def _room_noise(samples: int, seed: int) -> np.ndarray:
    """Noise of any kind from hiss to rumble, and of any level from inaudible to that of soft speech."""
    level, slope = uniforms(derive_seed(seed, "room"), 2)
    spectrum = np.fft.rfft(uniforms(derive_seed(seed, "hiss"), samples) - 0.5)
    hertz = np.fft.rfftfreq(samples, 1 / SAMPLE_RATE)
    noise = np.fft.irfft(spectrum / np.maximum(hertz, 50) ** slope, samples)
    decibels = _SOFTEST_NOISE + level * (_LOUDEST_NOISE - _SOFTEST_NOISE)
    return np.asarray(noise / noise.std() * 10 ** (decibels / 20), np.float32)
