"""Whisper's log mel features, batched on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.audio.rounded_shapes import power_spectra

FFT_SIZE = 400
HOP = 160


def log_mel(waveforms: Tensor, filters: Tensor, frames: int) -> Tensor:
    """[rows, samples] -> [rows, frames, bins] in float32: the first frames of each clip followed by silence."""
    with torch.autocast("cpu" if waveforms.is_cpu else "cuda", enabled=False):
        padded = F.pad(waveforms, (0, frames * HOP - waveforms.shape[1]))
        window = torch.hann_window(FFT_SIZE, device=waveforms.device)
        if padded.is_cpu:
            power = torch.stft(padded, FFT_SIZE, HOP, window=window, return_complex=True)[..., :-1].abs().square().mT
        else:  # the same, with few shapes of FFT
            centred = F.pad(padded, (FFT_SIZE // 2, FFT_SIZE // 2), "reflect")
            power = power_spectra(centred.unfold(1, FFT_SIZE, HOP)[:, :-1] * window)
        levels = (power @ filters).clamp_min(1e-10).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4
