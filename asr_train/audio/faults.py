"""Tells audio whose bytes are at fault, which every run would skip, from audio that only cannot be had at present."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from asr_train.audio.reading import AudioError, Unavailable, load, opened, unavailable
from asr_train.core.problems import Reason
from asr_train.core.utterance import SAMPLE_RATE, AudioRef

T = TypeVar("T")

DURATION_TOLERANCE = 0.1  # seconds by which a manifest may be off
_ROUNDING_SAMPLES = SAMPLE_RATE // 100  # by which resampling may miss the planned length
_QUIET_SECONDS = 2  # for which a file must have stayed as it is, before its bytes are blamed


def ruling_out_the_disk(read: Callable[[], T], ref: AudioRef) -> T:
    """Calls `read`. Any AudioError but `Unavailable` is then a fault of the bytes, which every run would meet.

    Decoders take a failing disk for damaged audio, so the bytes are read once by themselves.
    """
    try:
        return read()
    except AudioError as error:
        if isinstance(error, Unavailable) or ref.command:
            raise
    _require_bytes(ref)
    return read()


def load_measured(ref: AudioRef, expected: int, speed: float = 1.0) -> np.ndarray:
    """As `load`, for audio that was indexed before and should give about `expected` samples."""

    def load_and_compare() -> np.ndarray:
        samples = load(ref, speed)
        tolerance = DURATION_TOLERANCE * SAMPLE_RATE / speed if ref.is_unmeasured else _ROUNDING_SAMPLES
        if abs(len(samples) - expected) > tolerance:
            lengths = f"{len(samples) / SAMPLE_RATE:.2f} s, not {expected / SAMPLE_RATE:.2f} s"
            reason = Reason.FALSE_DURATION if ref.is_unmeasured else Reason.AUDIO_CHANGED
            raise AudioError(reason, f"{ref.place} gives {lengths}")
        return samples

    try:
        return ruling_out_the_disk(load_and_compare, ref)
    except Unavailable:
        raise
    except AudioError:
        if not (ref.command or ref.remote) and _is_being_written(ref):
            raise Unavailable(Reason.AUDIO_CHANGED, f"{ref.place} is empty or is being written", ref.path) from None
        raise


def _require_bytes(ref: AudioRef) -> None:
    with opened(ref) as file:
        while file.read(1 << 22):
            pass


def _is_being_written(ref: AudioRef) -> bool:
    try:
        status = Path(ref.path).stat()
    except OSError as error:
        raise unavailable(ref, error) from error
    return not status.st_size or abs(time.time() - status.st_ctime) < _QUIET_SECONDS
