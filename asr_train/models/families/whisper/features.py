"""Whisper's log mel features, batched on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

FFT_SIZE, HOP = 400, 160


def log_mel(waveforms: Tensor, filters: Tensor, frames: int) -> Tensor:
    """[rows, samples] -> [rows, frames, bins] in float32: the first frames of each clip followed by silence."""
    with torch.autocast("cpu" if waveforms.is_cpu else "cuda", enabled=False):
        padded = F.pad(waveforms, (0, frames * HOP - waveforms.shape[1]))
        window = torch.hann_window(FFT_SIZE, device=waveforms.device)
        power = torch.stft(padded, FFT_SIZE, HOP, window=window, return_complex=True)[..., :-1].abs().square()
        levels = (power.transpose(1, 2) @ filters).clamp_min(1e-10).log10()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4
