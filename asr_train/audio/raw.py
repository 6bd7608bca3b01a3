"""Reads bare 16-bit samples from a pipe, and refuses whatever else may come through it."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from asr_train.core.errors import UserError

_BYTES_A_READ = 3200
_FILE_START = re.compile(
    rb"RIFF|RIFX|RF64|riff|fLaC|OggS|ID3|NIST|FORM|caff|\.snd|#!AMR|FLV\x01|wvpk|MAC |TTA1|Creative Voice"
    rb"|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|\x00\x00\x01\xba|....(ftyp|styp|moov|moof)|(G.{187}){4}",
    re.DOTALL,
)
_LOUD = 0.2  # root mean square; random bytes give 0.58
_FLAT = 0.15  # spectral flatness; random bytes give 0.56, and voices and tones nearly 0
_MOSTLY = 2 / 3
_ENOUGH_BLOCKS = 10  # a microphone may start with a bang


def raw_samples(pipe: BinaryIO) -> Iterator[np.ndarray]:
    """Yields float32 samples as they come.

    MP3 and AAC need have no header, and neither have samples of another type. Taken for 16-bit samples, they all are
    loud white noise, as no recording is for most of its time.
    """
    blocks = 0
    noisy_blocks = 0
    while data := pipe.read(_BYTES_A_READ):
        if not blocks and _FILE_START.match(data):
            raise _refusal("an audio file")
        samples = np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / 32768
        blocks += 1
        noisy_blocks += _is_loud_white_noise(samples)
        if blocks >= _ENOUGH_BLOCKS and noisy_blocks > _MOSTLY * blocks:
            break
        yield samples
    if noisy_blocks > _MOSTLY * blocks:
        raise _refusal("compressed audio, such as MP3, or samples of another type")


def _is_loud_white_noise(samples: np.ndarray) -> bool:
    if not len(samples) or samples.std() < _LOUD:
        return False
    power = np.abs(np.fft.rfft(samples - samples.mean())) ** 2 + 1e-12
    return bool(np.exp(np.log(power).mean()) > _FLAT * power.mean())


def _refusal(found: str) -> UserError:
    return UserError(
        f"Standard input holds {found}, and must hold bare 16-bit samples of one channel. "
        "Name the file instead, or convert it: ffmpeg -i FILE -f s16le -ac 1 -ar 16000 -"
    )
