"""Makes speech without words out of a clip: its syllables in a random order, in another voice and at another pace."""

import numpy as np

from asr_train.audio.levels import FRAME, quiet_frames
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE

_HOP = 320  # between two grains, which overlap by half
_GRAINS_A_SYLLABLE = 12
_PITCHES = (0.7, 1.15)
_PACES = (0.9, 1.6)
_PAUSE = SAMPLE_RATE // 5  # before and after it


def babble(samples: np.ndarray, length: int, backwards: bool, seed: int) -> np.ndarray:
    """About `length` samples. Backwards, the sounds are unlike those of the clip's language."""
    speech = _without_pauses(samples)
    for_pitch, for_pace = uniforms(derive_seed(seed, "voice"), 2)
    pitch = np.interp(for_pitch, (0, 1), _PITCHES)
    pace = np.interp(for_pace, (0, 1), _PACES)

    grains = np.arange(length // _HOP + 1)
    syllables = len(speech) * uniforms(derive_seed(seed, "syllables"), len(grains))
    starts = syllables[grains // _GRAINS_A_SYLLABLE] + grains % _GRAINS_A_SYLLABLE * _HOP * pace
    places = starts[:, None] + np.arange(2 * _HOP) * pitch  # [grains, samples of a grain]
    faded = np.interp(places % len(speech), np.arange(len(speech)), speech) * np.hanning(2 * _HOP)
    joined = (faded[1:, :_HOP] + faded[:-1, _HOP:]).ravel()
    if backwards:
        joined = joined[::-1]
    return np.pad(joined, _PAUSE).astype(np.float32)


def _without_pauses(samples: np.ndarray) -> np.ndarray:
    is_quiet = quiet_frames(samples).repeat(FRAME)[: len(samples)]
    if is_quiet.all():
        return samples
    return samples[~is_quiet]
