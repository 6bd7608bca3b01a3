"""Turns the filterbanks that sherpa-onnx computes for NeMo's models into Parakeet's own, within the graph."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from asr_train.audio.features import FFT_SIZE, HOP
from asr_train.core.batch import length_mask
from asr_train.core.utterance import SAMPLE_RATE

_FLOOR = torch.finfo(torch.float32).eps  # of sherpa-onnx's energies
_UNDER_THE_FLOOR = _FLOOR / 3  # what such an energy is taken to be
_GUARD = 2**-24  # which Parakeet adds to each energy


class Filterbank(NamedTuple):
    bins: int
    highest_hz: int = SAMPLE_RATE // 2

    def filters(self) -> np.ndarray:
        """[bins, frequencies]"""
        from transformers.audio_utils import mel_filter_bank

        return mel_filter_bank(FFT_SIZE // 2 + 1, self.bins, 0, self.highest_hz, SAMPLE_RATE, "slaney", "slaney").T


# For a transducer its filters end early. It is asked for as many as there can be with none empty.
OF_TRANSDUCERS = Filterbank(180, 7600)


class FromSherpa(nn.Module):
    def __init__(self, given: Filterbank, wanted: Filterbank) -> None:
        super().__init__()
        self.given = given
        self.mixing = None if given == wanted else _mixing(given, wanted)

    def example(self, waveforms: Tensor) -> Tensor:
        """[rows, bins, frames], much as sherpa-onnx computes them."""
        spectra = torch.stft(waveforms, FFT_SIZE, HOP, window=torch.hann_window(FFT_SIZE), return_complex=True)
        energies = torch.from_numpy(self.given.filters()).float() @ spectra.abs().square()
        return energies.clamp(min=_FLOOR).log()

    def log_mels(self, logarithms: Tensor) -> Tensor:
        """[rows, bins, frames] -> the model's, before any normalisation"""
        energies = logarithms.exp()
        energies = torch.where(energies > 1.01 * _FLOOR, energies, _UNDER_THE_FLOOR)
        if self.mixing is not None:
            energies = self.mixing @ energies
        return (energies + _GUARD).log()

    def forward(self, logarithms: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, bins, frames] -> Parakeet's features in that layout, and their mask."""
        features = self.log_mels(logarithms)
        frames = (frames - 1).clamp(min=1)  # sherpa-onnx has one more at the end
        mask = length_mask(frames, features.shape[2])
        counts = frames[:, None, None]
        mean = (features * mask[:, None]).sum(2, keepdim=True) / counts
        centred = (features - mean) * mask[:, None]
        variance = centred.square().sum(2, keepdim=True) / (counts - 1).clamp(min=1)
        return centred / (variance.sqrt() + 1e-5), mask


def _mixing(given: Filterbank, wanted: Filterbank) -> Tensor:
    """[wanted bins, given bins]: the sums of the given filters that come closest to the wanted ones."""
    sources = given.filters()
    targets = wanted.filters()
    # The highest frequency that the given filters pass stands in for all above it.
    highest = np.flatnonzero(sources.any(0))[-1]
    targets[:, highest] += targets[:, highest + 1 :].sum(1)
    targets[:, highest + 1 :] = 0
    # A negative weight would let a loud neighbour cancel a quiet bin.
    weights = np.array([nnls(sources.T, target)[0] for target in targets])
    weights *= (targets.sum(1) / (weights @ sources.sum(1)))[:, None]  # so that white noise keeps its level
    return torch.from_numpy(weights).float()
