"""A clip as a transformers model takes it. Features are made for each clip alone, so that padding cannot enter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from asr_train.audio.features import FFT_SIZE, HOP
from asr_train.audio.specaugment import FILTERBANK_RATE, SpecAugmentConfig, spec_augment
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE

SHORTEST = SAMPLE_RATE // 5  # shorter clips get silence up to this, since a variance or a kernel may need it
_BANDS = 80  # in which a waveform is masked


class Clip(NamedTuple):
    samples: int
    audio: dict[str, Tensor]  # the encoder's arguments, each [1, ...] and on the host
    prompt: list[int]  # the decoder's first tokens

    @property
    def main_input(self) -> str:
        return next(name for name, value in self.audio.items() if value.is_floating_point())

    @property
    def mask(self) -> Tensor | None:
        return next((value for name, value in self.audio.items() if name.endswith("mask")), None)


def joined(inputs: Sequence[Tensor]) -> Tensor:
    """Along their first axis. All others are padded with zeros."""
    shape = [max(sizes) for sizes in zip(*(each.shape[1:] for each in inputs), strict=True)]
    padded = [each.new_zeros(len(each), *shape) for each in inputs]
    for whole, part in zip(padded, inputs, strict=True):
        whole[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)


class Augmenter:
    """SpecAugment for any layout of features, and for waveforms. Widths count in frames of 10 ms and in mel bins."""

    def __init__(self, config: SpecAugmentConfig, short: Clip, long: Clip, bins: int) -> None:
        """The two clips show where time is."""
        one, other = (each.audio[each.main_input].shape for each in (short, long))
        self.config = config
        self.bins = bins
        self.is_waveform = long.samples in other
        self.is_padded = one == other  # to a fixed length, as for Whisper's encoder
        self.is_time_last = one[1] == other[1]
        if self.is_waveform and (config.time_warp or config.frequency_warp):
            raise UserError("This model reads the waveform, which model.specaugment cannot warp. Remove the warps.")

    def __call__(self, clip: Clip, seed: int) -> Clip:
        values = clip.audio[clip.main_input].clone()
        if self.is_waveform:
            values = self._masked_waveform(values.flatten(), seed).view_as(values)
        else:
            frames = clip.samples // HOP if clip.mask is None else int(clip.mask.sum())
            own = (values.mT if self.is_time_last else values)[0, :frames]
            own.copy_(self._masked_features(own, clip.samples / SAMPLE_RATE, seed))
        return clip._replace(audio=clip.audio | {clip.main_input: values})

    def _masked_features(self, features: Tensor, seconds: float, seed: int) -> Tensor:
        """A frame may stack several spectra, or their deltas. All get the same masks, which hold their mean."""
        bins = features.shape[1] if features.shape[1] % self.bins else self.bins
        spectra = features.unflatten(1, (-1, bins)).transpose(0, 1)
        rate = len(features) / seconds
        widths = {key: round(getattr(self.config, key) * rate / FILTERBANK_RATE) for key in ("time_width", "time_warp")}
        config = replace(self.config, **widths)
        means = spectra.mean((1, 2), keepdim=True)
        lengths = torch.full((len(spectra),), len(features))
        masked = spec_augment(spectra - means, lengths, [seed] * len(spectra), config, frame_rate=rate) + means
        return masked.transpose(0, 1).flatten(1)

    def _masked_waveform(self, samples: Tensor, seed: int) -> Tensor:
        window = torch.hann_window(FFT_SIZE)
        spectra = torch.stft(samples, FFT_SIZE, HOP, window=window, return_complex=True)  # [frequencies, frames]
        frames = spectra.shape[1]
        kept = spec_augment(torch.ones(1, frames, _BANDS), torch.tensor([frames]), [seed], self.config)[0]
        mels = torch.linspace(0, SAMPLE_RATE / 2 / 700, len(spectra)).log1p()
        bands = (mels / mels[-1] * (_BANDS - 1)).round().long()
        return torch.istft(spectra * kept.T[bands], FFT_SIZE, HOP, window=window, length=len(samples))
