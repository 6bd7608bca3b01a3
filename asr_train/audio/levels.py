"""Measures how loud audio is, raises it if it is very quiet, and cuts long audio at its quietest moments."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asr_train.core.utterance import SAMPLE_RATE

ReadSamples = Callable[[int, int], np.ndarray]  # takes the first sample and the number of samples

FRAME_SECONDS = 0.02
FRAME = round(FRAME_SECONDS * SAMPLE_RATE)
_QUIET_PEAK = 0.01  # -40 dB of full scale
_USUAL_PEAK = 0.25
_MOST_GAIN = 1000.0
_DIGITAL_SILENCE = -80  # dB
_PAUSE_WINDOW = 3200  # samples; 0.2 s is longer than the closure of a stop consonant
_PAUSE_HOP = 160


def audible(samples: np.ndarray) -> np.ndarray:
    """The samples as they are, or raised to a usual level if they are so quiet that models miss words."""
    if not len(samples):
        return samples
    lowest = samples.min()
    highest = samples.max()
    if lowest == highest:  # the mean's rounding error would be raised
        return samples
    # An offset, such as a cheap microphone has, is no sound.
    offset = samples.mean()
    gain = gain_for(max(highest - offset, offset - lowest))
    if gain == 1:
        return samples
    return np.asarray((samples - offset) * gain)


def gain_for(peak: float) -> float:
    """The factor by which audio with this peak is raised."""
    if 0 < peak <= _QUIET_PEAK:
        return min(_USUAL_PEAK / float(peak), _MOST_GAIN)
    return 1.0


def decibels(samples: np.ndarray) -> np.ndarray:
    """[frames]: the power of each 20 ms. Differences of samples are taken first, which removes hum and any offset."""
    changes = np.diff(samples, prepend=samples[:1]) + 0.1 * (samples - samples.mean())
    frames = np.pad(changes, (0, -len(changes) % FRAME)).reshape(-1, FRAME)
    return np.asarray(10 * np.log10(np.square(frames).mean(1) + 1e-10))


def quiet_frames(samples: np.ndarray) -> np.ndarray:
    """[frames]: true in the gaps between words, judged by the loudest and the softest of these samples."""
    levels = decibels(audible(samples))
    floor, speech = np.percentile(levels, [5, 95])
    floor = max(floor, speech - 50)  # digital silence is far below the noise of a room
    return np.asarray((levels < floor + 0.3 * (speech - floor)) | (levels < _DIGITAL_SILENCE))


def runs(mask: np.ndarray) -> np.ndarray:
    """[runs, 2]: where each stretch of true values starts and ends."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def cut_at_pauses(read: ReadSamples, total: int, longest: int) -> Iterator[np.ndarray]:
    """Segments of at most `longest` samples that together make the whole. One is in memory at a time."""
    start = 0
    while total - start > longest:
        # The cut is sought in the second half, but early enough to leave the last segment a sixth of the longest.
        samples = read(start, longest)
        cut = quietest(samples, longest // 2, min(longest, total - start - longest // 6))
        yield samples[:cut]
        start += cut
    yield read(start, total - start)


def quietest(samples: np.ndarray, first: int, last: int) -> int:
    """The middle of the quietest stretch between two samples."""
    window = min(_PAUSE_WINDOW, last - first)
    energy = sliding_window_view(np.square(samples[first:last]), window)[::_PAUSE_HOP].sum(1)
    return first + _PAUSE_HOP * int(energy.argmin()) + window // 2


def read_after(read: ReadSamples, offset: int, start: int, count: int) -> np.ndarray:
    """Reads as if the recording began at `offset`."""
    return read(offset + start, count)


def part_of(samples: np.ndarray, start: int, count: int) -> np.ndarray:
    """A part of audio in memory. With its first argument bound, this is a `ReadSamples`."""
    return samples[start : start + count]
