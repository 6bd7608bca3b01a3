"""The features that our encoders start from."""

import torch
from torch import Tensor, nn

from asr_train.audio import features as kaldi
from asr_train.audio.config import SpecAugmentConfig
from asr_train.audio.features import Lengths
from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch, length_mask
from asr_train.models.outputs import Encoded

TAIL = 24  # frames of silence that a causal model hears after each clip, in which it can finish its last word


class Filterbanks(nn.Module):
    """Log energies for 16-bit samples: Kaldi's by default, or else those that sherpa-onnx gives to a transducer."""

    def __init__(self, bins: int, as_sherpa: bool) -> None:
        super().__init__()
        self.bins = bins
        self.as_sherpa = as_sherpa
        self.lead = kaldi.MIRRORED_BEFORE if as_sherpa else 0  # samples of the first frame that lie before the clip

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """[rows, samples] -> [rows, frames, bins]"""
        if self.as_sherpa:
            waveforms = kaldi.with_mirrored_ends(waveforms, lengths)
        return self.within(waveforms)

    def within(self, waveforms: Tensor) -> Tensor:
        """Only the frames that lie wholly within these samples."""
        if self.as_sherpa:
            return kaldi.filterbanks(waveforms, self.bins, kaldi.SHERPA_HIGHEST).clamp_min(kaldi.SHERPA_FLOOR)
        return kaldi.filterbanks(waveforms, self.bins)

    def frames(self, samples: Lengths) -> Lengths:
        if self.as_sherpa:
            return kaldi.frame_count(samples + kaldi.MIRRORED_BEFORE + kaldi.MIRRORED_AFTER)
        return kaldi.frame_count(samples)


class FilterbankFrontEnd(nn.Module):
    """Normalised log mel filterbanks, 100 frames a second, with SpecAugment in training. It has no weights."""

    def __init__(
        self,
        bins: int,
        specaugment: SpecAugmentConfig,
        normalise_each_bin: bool = True,
        as_sherpa: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.bins = bins
        self.specaugment = specaugment
        self.normalise_each_bin = normalise_each_bin
        self.filterbanks = Filterbanks(bins, as_sherpa)
        self.causal = causal

    def frames(self, samples: Lengths) -> Lengths:
        if self.causal:
            return self.filterbanks.frames(samples) + TAIL
        return self.filterbanks.frames(samples)

    def forward(self, batch: Batch) -> Encoded:
        """-> states [rows, frames, bins]"""
        waveforms = batch.waveforms
        lengths = batch.lengths
        if batch.views > 1:  # the views differ only in their augmentation, so their features are computed once
            waveforms = waveforms.chunk(batch.views)[0]
            lengths = lengths.chunk(batch.views)[0]
        audio_frames = self.filterbanks.frames(lengths)
        frames = self.frames(lengths)
        features = self.filterbanks(waveforms, batch.on_device(lengths))
        features = self._normalised(features, batch.on_device(audio_frames))
        if not self.training:
            return Encoded(features, frames)
        seeds = [row.seed for row in batch.rows[: len(frames)]]
        views = [spec_augment(features, audio_frames, seeds, self.specaugment, view) for view in range(batch.views)]
        return Encoded(torch.cat(views), frames.repeat(batch.views))

    def _normalised(self, features: Tensor, frames: Tensor) -> Tensor:
        if not self.causal:
            return kaldi.normalised(features, frames, self.normalise_each_bin)
        features = nn.functional.pad(features * length_mask(frames, features.shape[1])[..., None], (0, 0, 0, TAIL))
        sums = features.new_zeros(features.shape[0], self.bins + 1)
        features, _ = kaldi.running_normalised(features, sums, self.normalise_each_bin)
        return features * length_mask(frames + TAIL, features.shape[1])[..., None]
