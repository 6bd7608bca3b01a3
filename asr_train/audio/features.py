"""Batched log mel filterbanks that agree with Kaldi's."""

import math
from functools import cache
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance.kaldi import get_mel_banks

from asr_train.audio.rounded_shapes import power_spectra
from asr_train.core.batch import length_mask
from asr_train.core.utterance import SAMPLE_RATE

WINDOW = 400
HOP = 160
FFT_SIZE = 512
# sherpa-onnx centres a frame on each hop, stops at 7,600 Hz, and takes samples from -1 to 1 rather than 16-bit ones.
MIRRORED_BEFORE = (WINDOW - HOP) // 2
MIRRORED_AFTER = WINDOW // 2
SHERPA_HIGHEST = 7600.0
SHERPA_OFFSET = 2 * math.log(32768)
SHERPA_FLOOR = math.log(torch.finfo(torch.float32).eps) + SHERPA_OFFSET

_MEMORY = 1000  # frames, after which a frame's weight in the running mean has fallen to 1/e
_PRIOR_FRAMES = 100  # of the usual level, which the mean also holds, so that it is steady for the first word
_USUAL_LEVEL = 12.0
_USUAL_DEVIATION = 3.0
_SILENCE = -3.0

Lengths = TypeVar("Lengths", Tensor, np.ndarray)


def frame_count(samples: Lengths) -> Lengths:
    return ((samples - WINDOW) // HOP + 1).clip(0)


def with_mirrored_ends(waveforms: Tensor, lengths: Tensor) -> Tensor:
    """Each row of [rows, samples] reflected at its own two ends, as by Kaldi without `snip_edges`."""
    beyond = torch.arange(MIRRORED_AFTER, device=waveforms.device)
    ends = waveforms.gather(1, (lengths[:, None] - 1 - beyond).clamp_min(0))
    longer = F.pad(waveforms, (0, MIRRORED_AFTER)).scatter(1, lengths[:, None] + beyond, ends)
    return torch.cat([longer[:, :MIRRORED_BEFORE].flip(1), longer], 1)


def filterbanks(waveforms: Tensor, bins: int, highest: float = SAMPLE_RATE / 2) -> Tensor:
    """[rows, samples] -> [rows, frames, bins], in float32 even under autocast, where the mel product overflows."""
    window, banks = _constants(bins, highest, waveforms.device)
    device_type = "cpu" if waveforms.is_cpu else "cuda"
    with torch.autocast(device_type, enabled=False):
        # Frames are cut at the FFT's size, and the window is padded with zeros to match. Kaldi removes each frame's
        # mean and then pre-emphasises the frame. The window is 0 at a frame's first sample, so we can pre-emphasise
        # the whole clip at once instead, and then subtract the 0.03 of the mean that pre-emphasis has left.
        padded = F.pad(waveforms, (1, FFT_SIZE - WINDOW + max(0, WINDOW - waveforms.shape[1])))
        means = padded[:, 1 : WINDOW - FFT_SIZE].unfold(1, WINDOW, HOP).mean(-1, keepdim=True)
        emphasised = torch.add(padded[:, 1:], padded[:, :-1], alpha=-0.97).unfold(1, FFT_SIZE, HOP)
        power = power_spectra((emphasised - 0.03 * means).mul_(window))
        return (power @ banks).clamp_min(torch.finfo(torch.float32).eps).log()


def normalised(features: Tensor, frames: Tensor, each_bin: bool = True) -> Tensor:
    """Each clip with a mean of 0, in each bin or over all, and a variance of 1 over all bins; padding becomes 0.

    One variance for all bins keeps the empty upper band of telephone speech from being amplified.
    """
    mask = length_mask(frames, features.shape[1])[..., None]
    count = frames.clamp_min(1)[:, None, None]
    features = features.clamp_min(0) * mask  # digital silence would otherwise lie far below any real sound
    means = features.sum(1, keepdim=True) / count
    if not each_bin:
        means = means.mean(2, keepdim=True)
    centred = (features - means) * mask
    variance = centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / count
    return centred * (variance + 1e-3).rsqrt()


def running_normalised(features: Tensor, sums: Tensor, each_bin: bool = True) -> tuple[Tensor, Tensor]:
    """Takes from each frame the mean of those up to it. Digital silence is left out of that, and gets a fixed value.

    `sums` is [rows, bins + 1]: the weighted sum of earlier frames and the sum of their weights. It comes back updated.
    """
    features = features.clamp_min(0)
    has_sound = features.amax(2, keepdim=True) > SHERPA_FLOOR + 0.01
    weights = (torch.arange(1, features.shape[1] + 1, device=features.device).double() / _MEMORY).exp()[:, None]
    added = (F.pad(features, (0, 1), value=1.0) * has_sound).double() * weights
    running = ((sums[:, None].double() + added.cumsum(1)) / weights).float()
    means = (running[..., :-1] + _PRIOR_FRAMES * _USUAL_LEVEL) / (running[..., -1:] + _PRIOR_FRAMES)
    if not each_bin:
        means = means.mean(2, keepdim=True)
    centred = features - means
    return (centred / _USUAL_DEVIATION).where(has_sound, _SILENCE), running[:, -1]


@cache  # not buffers of a module, which engines may cast to half precision
def _constants(bins: int, highest: float, device: torch.device) -> tuple[Tensor, Tensor]:
    povey_window = F.pad(torch.hann_window(WINDOW, periodic=False).pow(0.85), (0, FFT_SIZE - WINDOW))
    # Kaldi's samples are 16-bit numbers, so the window is scaled to those.
    banks, _ = get_mel_banks(bins, FFT_SIZE, SAMPLE_RATE, 20.0, highest, 100.0, -500.0, 1.0)
    return (povey_window * 32768).to(device), F.pad(banks, (0, 1)).T.contiguous().to(device)
