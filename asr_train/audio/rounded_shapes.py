"""Pads the inputs of convolutions and FFTs on a GPU with zeros, to one of a few sizes.

cuDNN and cuFFT make a plan for each shape that they meet, and nearly every batch of speech has a new one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIZES_AN_OCTAVE = 8


def rounded(size: int) -> int:
    """The next of the few sizes, which is at most an eighth more."""
    return size + -size % _spacing(size)


def rounded_down(size: int) -> int:
    return size - size % _spacing(size)


def _spacing(size: int) -> int:
    return max(1, (1 << size.bit_length()) // (2 * _SIZES_AN_OCTAVE))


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
        padded = F.pad(flat, (0, 0, 0, rounded(count) - count))
        spectrum = torch.fft.rfft(padded)[:count].unflatten(0, frames.shape[:2])
    return torch.addcmul(spectrum.real * spectrum.real, spectrum.imag, spectrum.imag)
