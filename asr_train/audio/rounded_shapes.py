"""cuDNN and cuFFT make a plan for each shape that they meet, and nearly every batch of speech has a new one.

So on a GPU their inputs are padded with zeros to one of a few sizes, and the padding is cut from the result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIZES_AN_OCTAVE = 8


def rounded(size: int) -> int:
    """At most an eighth more."""
    unit = max(1, (1 << size.bit_length()) // (2 * _SIZES_AN_OCTAVE))
    return size + -size % unit


def with_rounded_shape(maps: Tensor) -> Tensor:
    """Pads the rows and frames of [rows, channels, frames, ...] for a convolution."""
    if maps.is_cpu:
        return maps
    rows, _, frames, *others = maps.shape
    return F.pad(maps, (0, 0) * len(others) + (0, rounded(frames) - frames, 0, 0, 0, rounded(rows) - rows))


def power_spectra(frames: Tensor) -> Tensor:
    """[rows, frames, samples] -> [rows, frames, samples / 2 + 1]"""
    if frames.is_cpu:
        spectrum = torch.fft.rfft(frames)
    else:
        flat = frames.flatten(0, 1)
        count = len(flat)
        spectrum = torch.fft.rfft(F.pad(flat, (0, 0, 0, rounded(count) - count)))[:count].unflatten(0, frames.shape[:2])
    return torch.addcmul(spectrum.real * spectrum.real, spectrum.imag, spectrum.imag)
