"""Test signals that stand in for speech when two computations are compared."""

import torch

from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.utterance import SAMPLE_RATE


def probe(*seconds: float) -> Batch:
    """A batch with a clip of each length: gliding harmonics in bursts, over noise."""
    generator = torch.Generator().manual_seed(0)
    waveforms = []
    for length in seconds:
        time = torch.arange(int(length * SAMPLE_RATE)) / SAMPLE_RATE
        harmonics = [torch.sin(2 * torch.pi * number * (110 + 25 * time) * time) / number for number in range(1, 20)]
        bursts = 0.1 * torch.stack(harmonics).sum(0) * torch.sin(9 * time).relu()
        waveforms.append(bursts + 0.01 * torch.randn(len(time), generator=generator))
    return Batch.of(waveforms, [Row(FILLER.utterance, len(waveform)) for waveform in waveforms])
