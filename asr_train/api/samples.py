"""Checks the samples that a caller passes, and makes them one channel of float32."""

from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from asr_train.audio.channels import mixed
from asr_train.audio.reading import LOUDEST
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE

_MOST_CHANNELS = 8


def has_its_rate(audio: Any) -> bool:
    """Whether it is (samples, rate), as soundfile and torchaudio return."""
    is_a_pair = isinstance(audio, tuple) and len(audio) == 2
    return is_a_pair and isinstance(audio[0], np.ndarray | Tensor) and isinstance(audio[1], Real)


def mono_samples(audio: Any, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """A whole clip's samples, with its channels mixed as those of a file are."""
    return mixed(samples_by_channel(audio), sample_rate)


def single_channel(audio: Any) -> np.ndarray:
    """A stream's next samples. Their channels are not mixed, since whether they cancel shows only in later audio."""
    samples = samples_by_channel(audio)
    if samples.shape[1] > 1:
        raise UserError(f"A stream takes one channel, and these samples have {samples.shape[1]}. Pass samples[:, 0].")
    return np.ascontiguousarray(samples[:, 0])


def samples_by_channel(audio: Any) -> np.ndarray:
    """The samples as [frames, channels] of float32."""
    if isinstance(audio, Tensor):
        audio = audio.detach().cpu()
        if audio.is_floating_point():  # numpy has no bfloat16
            audio = audio.float()
    try:
        samples = np.asarray(audio)
    except ValueError as error:
        raise UserError("Samples must be an array of numbers. Give several clips as a list of arrays.") from error
    if samples.dtype.kind not in "fiu":
        raise UserError(f"A clip is a path or floating-point samples, and this is {type(audio).__name__}.")
    if samples.dtype.kind != "f":
        raise UserError(
            f"Samples must be floating-point numbers from -1 to 1, and these are {samples.dtype}. "
            "Divide 16-bit integers by 32768."
        )
    if samples.ndim == 1 or (samples.ndim == 2 and len(samples) == 1):
        samples = samples.reshape(-1, 1)
    if samples.ndim != 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
        raise UserError(
            f"Samples must be [frames] or [frames, channels], and these are {list(samples.shape)}. "
            "If the channels come first, pass samples.T. Give several clips as a list."
        )
    peak = np.abs(samples).max(initial=0)
    if not np.isfinite(peak):
        raise UserError("Some samples are NaN or infinite. Mend what made them, or replace them by 0.")
    if peak > LOUDEST:
        raise UserError(f"Samples must be from -1 to 1, and these reach {peak:g}. Divide 16-bit values by 32768.")
    return samples.astype(np.float32)
