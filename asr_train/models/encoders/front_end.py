"""The features that our encoders start from."""

import torch
from torch import nn

from asr_train.audio.features import filterbanks, frame_count, normalised
from asr_train.audio.specaugment import SpecAugmentConfig, spec_augment
from asr_train.core.batch import Batch
from asr_train.models.outputs import Encoded


class FilterbankFrontEnd(nn.Module):
    """Normalised log mel filterbanks, 100 frames a second, with SpecAugment in training. It has no weights."""

    def __init__(self, bins: int, specaugment: SpecAugmentConfig, normalise_each_bin: bool = True) -> None:
        super().__init__()
        self.bins, self.specaugment, self.normalise_each_bin = bins, specaugment, normalise_each_bin

    def forward(self, batch: Batch) -> Encoded:
        """-> states [rows, frames, bins]"""
        waveforms, frames = batch.waveforms, frame_count(batch.lengths)
        if batch.views > 1:  # the views differ only in their augmentation, so their features are computed once
            waveforms, frames = waveforms.chunk(batch.views)[0], frames.chunk(batch.views)[0]
        features = normalised(filterbanks(waveforms, self.bins), batch.on_device(frames), self.normalise_each_bin)
        if not self.training:
            return Encoded(features, frames)
        seeds = [row.seed for row in batch.rows[: len(frames)]]
        views = [spec_augment(features, frames, seeds, self.specaugment, view) for view in range(batch.views)]
        return Encoded(torch.cat(views), frames.repeat(batch.views))
