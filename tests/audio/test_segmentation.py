"""Cutting long audio at its pauses."""

import numpy as np

from asr_train.audio.levels import cut_at_pauses
from tests.support.corpora import speak


def test_long_audio_is_cut_at_pauses_and_none_is_lost():
    waveform = np.concatenate([np.r_[speak("ab" * 2), np.zeros(4000, np.float32)]] * 9)
    for longest in (40_000, 50_000, len(waveform) - 1):
        pieces = list(cut_at_pauses(lambda start, count: waveform[start : start + count], len(waveform), longest))
        np.testing.assert_array_equal(np.concatenate(pieces), waveform)
        assert all(longest // 6 <= len(piece) <= longest for piece in pieces)
        assert all(np.abs(piece[-800:]).max() < 0.02 for piece in pieces)
