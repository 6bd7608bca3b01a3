"""How loud audio is from moment to moment, and where its pauses are."""

import numpy as np

from asr_train.core.utterance import SAMPLE_RATE

SILENT_PEAK = 1e-3  # -60 dB of full scale
FRAME_SECONDS = 0.02
FRAME = round(FRAME_SECONDS * SAMPLE_RATE)
_DIGITAL_SILENCE, _STEADY_RANGE = -80, 3.3  # dB
_SHORTEST_STEADY = 50  # frames; one vowel can be steady for less


def is_silent(samples: np.ndarray) -> bool:
    return bool(np.abs(samples).max(initial=0) < SILENT_PEAK)


def decibels(samples: np.ndarray) -> np.ndarray:
    """[frames]: the power of each 20 ms. Differences of samples are taken first, which removes hum and any offset."""
    changes = np.diff(samples, prepend=samples[:1]) + 0.1 * (samples - samples.mean())
    frames = np.pad(changes, (0, -len(changes) % FRAME)).reshape(-1, FRAME)
    return np.asarray(10 * np.log10(np.square(frames).mean(1) + 1e-10))


def quiet_frames(samples: np.ndarray) -> np.ndarray:
    """[frames]: true where there seems to be no speech, judged by the loudest and the softest of these samples."""
    levels = decibels(samples)
    floor, speech = np.percentile(levels, [5, 95])
    floor = max(floor, speech - 50)  # digital silence is far below the noise of a room
    return np.asarray((levels < floor + 0.3 * (speech - floor)) | (levels < _DIGITAL_SILENCE))


def is_steady(samples: np.ndarray) -> bool:
    """As a fan or a tap is: no fifth of a second stands out, as even one word would."""
    levels = decibels(samples)
    levels = levels[levels > _DIGITAL_SILENCE]
    if len(levels) < _SHORTEST_STEADY:
        return False
    loudest = np.median(np.lib.stride_tricks.sliding_window_view(levels, 10), 1).max()
    return bool(loudest - np.percentile(levels, 10) < _STEADY_RANGE)


def runs(mask: np.ndarray) -> np.ndarray:
    """[runs, 2]: where each stretch of true values starts and ends."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
