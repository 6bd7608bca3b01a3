"""Makes a window's audio and transcript from its parts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asr_train.core.batch import Row, TimedTokens
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.sampling.requests import Clip

_SOFTEST_NOISE, _LOUDEST_NOISE = -90, -30  # dB of full scale


def joined(clip: Clip, audio: Sequence[np.ndarray | None]) -> tuple[Row, np.ndarray] | None:
    """`audio` has the samples of each of the clip's pieces. One that could not be read is left out, with its text."""
    assert clip.row.window and clip.parts is not None
    if not clip.parts:
        return clip.row, room_noise(clip.row.samples, clip.row.seed)
    segments: list[TimedTokens] = []
    ids: list[str] = []
    heard = []
    length = 0
    for part, samples in zip(clip.parts, audio, strict=False):
        if samples is not None and part.row.window:
            offset = length / SAMPLE_RATE
            segments += [TimedTokens(offset + a, offset + (b or a), text) for a, b, text in part.row.window.segments]
            ids += part.row.ids
            heard.append(samples)
            length += len(samples)
    if not heard:
        return None
    if clip.tail and clip.tail.row.window and all(each is not None for each in audio) and segments:
        starts = [length / SAMPLE_RATE + each.start for each in clip.tail.row.window.segments[:1]]
        segments += [TimedTokens(start, None, ()) for start in starts if start * SAMPLE_RATE < clip.row.samples]
        heard.append(np.asarray(audio[-1])[: clip.row.samples - length])
    window = clip.row.window._replace(segments=segments, ids=ids, samples=length)
    samples = np.concatenate(heard)
    tokens = [token for each in segments for token in each.tokens]
    return replace(clip.row, samples=len(samples), tokens=tokens, window=window), samples


def room_noise(samples: int, seed: int) -> np.ndarray:
    """Anything from hiss to rumble, from inaudible to as loud as soft speech."""
    level, slope = uniforms(derive_seed(seed, "room"), 2)
    spectrum = np.fft.rfft(uniforms(derive_seed(seed, "hiss"), samples) - 0.5)
    hertz = np.fft.rfftfreq(samples, 1 / SAMPLE_RATE)
    noise = np.fft.irfft(spectrum / np.maximum(hertz, 50) ** slope, samples)
    decibels = _SOFTEST_NOISE + level * (_LOUDEST_NOISE - _SOFTEST_NOISE)
    return np.asarray(noise / noise.std() * 10 ** (decibels / 20), np.float32)
