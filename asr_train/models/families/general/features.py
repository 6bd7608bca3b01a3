"""A clip's inputs for a transformers model, and their masks. Each clip is taken alone, so padding cannot enter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.config import SpecAugmentConfig
from asr_train.audio.features import FFT_SIZE, HOP
from asr_train.audio.specaugment import FILTERBANK_RATE, spec_augment
from asr_train.core.batch import FILLER, Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.models import hf
from asr_train.models.contract import PLAIN_REQUEST

SHORTEST = SAMPLE_RATE // 5  # shorter clips get silence up to this, since a variance or a kernel may need it
_BANDS = 80  # in which a waveform is masked


class ClipInputs(NamedTuple):
    samples: int
    audio: dict[str, Tensor]  # the encoder's arguments, each [1, ...] and on the host
    prompt: list[int]  # the decoder's first tokens
    chunk: int = 0  # in frames, for an encoder whose attention stops at the end of each

    @property
    def main_input(self) -> str:
        return next(name for name, value in self.audio.items() if value.is_floating_point())

    @property
    def mask(self) -> Tensor | None:
        return next((value for name, value in self.audio.items() if name.endswith("mask")), None)


class ClipFeaturiser:
    """Makes a clip's inputs with a feature extractor. It runs in the loader's workers, so it holds no model."""

    def __init__(self, extractor: Any) -> None:
        self.extractor = extractor

    def __call__(self, samples: np.ndarray, row: Row) -> ClipInputs:
        padded = np.pad(samples, (0, max(SHORTEST - len(samples), 0)))
        with np.errstate(all="ignore"), hf.quietly():
            clip = self._inputs(padded, row.utterance)
        clip.audio[clip.main_input].nan_to_num_(0, 0, 0)  # some extractors divide silence by its deviation
        return clip

    def of_silence(self, samples: int) -> ClipInputs:
        return self(np.zeros(samples, np.float32), FILLER)

    def _inputs(self, samples: np.ndarray, utterance: Utterance) -> ClipInputs:
        found = self.extractor(samples, return_attention_mask=True, **PLAIN_REQUEST.options)
        audio = {name: value for name, value in found.items() if isinstance(value, Tensor)}
        return ClipInputs(len(samples), audio, [])


def joined(inputs: Sequence[Tensor]) -> Tensor:
    """The inputs, joined along their first axis. All other axes are padded with zeros."""
    shape = [max(sizes) for sizes in zip(*(each.shape[1:] for each in inputs), strict=True)]
    padded = [each.new_zeros(len(each), *shape) for each in inputs]
    for whole, part in zip(padded, inputs, strict=True):
        whole[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)


class ClipMasker:
    """SpecAugment for any layout of features, and for waveforms. Widths count in frames of 10 ms and in mel bins."""

    def __init__(self, config: SpecAugmentConfig, short: ClipInputs, long: ClipInputs, bins: int) -> None:
        """Two clips of different lengths show which axis is time."""
        short_shape = short.audio[short.main_input].shape
        long_shape = long.audio[long.main_input].shape
        self.config = config
        self.bins = bins
        self.is_waveform = long.samples in long_shape
        self.is_padded = short_shape == long_shape  # to a fixed length, as for Whisper's encoder
        self.is_time_last = short_shape[1] == long_shape[1]
        if self.is_waveform and (config.time_warp or config.frequency_warp):
            raise UserError("This model reads the waveform, which model.specaugment cannot warp. Remove the warps.")

    def __call__(self, clip: ClipInputs, seed: int) -> ClipInputs:
        values = clip.audio[clip.main_input].clone()
        if self.is_waveform:
            values = self._masked_waveform(values.flatten(), seed).view_as(values)
        else:
            own = self._real_frames(values, clip)
            own.copy_(self._masked_features(own, clip.samples / SAMPLE_RATE, seed))
        return clip._replace(audio=clip.audio | {clip.main_input: values})

    def _real_frames(self, values: Tensor, clip: ClipInputs) -> Tensor:
        """A view of the features without their padding, as [frames, width]."""
        if self.is_time_last:
            values = values.mT
        if clip.mask is None:
            return values[0, : clip.samples // HOP]
        return values[0, : int(clip.mask.sum())]

    def _masked_features(self, features: Tensor, seconds: float, seed: int) -> Tensor:
        """The masked features. A frame may stack several spectra, or their deltas, which all get the same masks."""
        bins = self.bins
        if features.shape[1] % bins:
            bins = features.shape[1]
        spectra = features.unflatten(1, (-1, bins)).transpose(0, 1)
        rate = len(features) / seconds
        config = replace(
            self.config,
            time_width=round(self.config.time_width * rate / FILTERBANK_RATE),
            time_warp=round(self.config.time_warp * rate / FILTERBANK_RATE),
        )
        means = spectra.mean((1, 2), keepdim=True)  # which the masks hold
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
