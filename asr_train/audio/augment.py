"""Waveform augmentation. Each utterance comes with a seed that determines every random choice.

Only NumPy is used, because these NumPy operations give the same result with any number of threads. The audio is
therefore the same with or without loader workers.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from asr_train.audio import reading
from asr_train.core.errors import UserError
from asr_train.core.schema import NonNegative, Positive, Share
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE, AudioRef


@dataclass(frozen=True)
class AugmentConfig:
    speeds: list[Positive] = field(default_factory=lambda: [0.9, 1.0, 1.1])
    gain_db: NonNegative = 0.0
    noise_dir: str | None = None
    noise_probability: Share = 0.5
    noise_min_snr_db: float = 5.0
    noise_max_snr_db: float = 20.0
    reverb_dir: str | None = None
    reverb_probability: Share = 0.3

    def __post_init__(self) -> None:
        if not self.speeds or not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise UserError("data.augment.speeds must list speeds from 0.5 to 2. [1.0] turns speed perturbation off.")
        if self.noise_min_snr_db > self.noise_max_snr_db:
            raise UserError("data.augment.noise_min_snr_db is above noise_max_snr_db. Swap them.")


class Augmenter:
    """Applies reverberation, then noise, then gain. The epoch plan chooses the speed, since that changes the length."""

    def __init__(self, config: AugmentConfig) -> None:
        self.config = config
        self.noises = _recordings(config.noise_dir, "data.augment.noise_dir")
        self.responses = _recordings(config.reverb_dir, "data.augment.reverb_dir")

    @property
    def fingerprint(self) -> int:
        return derive_seed([(Path(path).name, *recording) for path, recording in self.noises + self.responses])

    def __call__(self, samples: np.ndarray, seed: int) -> np.ndarray:
        config = self.config
        reverb, room, channel, noisy, noise, place, snr, gain = uniforms(derive_seed(seed, "waveform"), 8).tolist()
        if self.responses and reverb < config.reverb_probability:
            path, recording = self.responses[int(room * len(self.responses))]
            samples = reverberate(samples, reading.load(AudioRef(path, channel=int(channel * recording.channels))))
        if self.noises and noisy < config.noise_probability:
            path, recording = self.noises[int(noise * len(self.noises))]
            seconds = len(samples) / SAMPLE_RATE
            start = place * max(0.0, recording.frames / recording.rate - seconds)
            snr_db = config.noise_min_snr_db + snr * (config.noise_max_snr_db - config.noise_min_snr_db)
            samples = add_noise(samples, reading.load(AudioRef(path, start, seconds)), snr_db)
        if config.gain_db:
            samples = samples * 10 ** ((2 * gain - 1) * config.gain_db / 20)
        return samples


def reverberate(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolves with an impulse response, keeping the length and RMS level. The direct sound is not delayed."""
    size = 1 << (len(samples) + len(response)).bit_length()
    wet = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size), size)
    wet = wet[int(np.abs(response).argmax()) :][: len(samples)]
    return (wet * (_rms(samples) / _rms(wet))).astype(np.float32)


def add_noise(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    noise = np.resize(noise, len(samples))  # loops noise that is shorter than the utterance
    return samples + noise * (_rms(samples) / _rms(noise) * 10 ** (-snr_db / 20))


def _rms(samples: np.ndarray) -> float:
    return max(float(np.sqrt(np.square(samples, dtype=np.float64).mean())), 1e-9)


def _recordings(folder: str | None, key: str) -> list[tuple[str, reading.Recording]]:
    if folder is None:
        return []
    paths = sorted(str(path) for path in Path(folder).rglob("*") if path.suffix.lower() in reading.AUDIO_SUFFIXES)
    if not paths:
        raise UserError(f"{key}: there is no audio file under {folder}. Name a folder of recordings.")
    try:
        recordings = [(path, reading.measure(AudioRef(path))) for path in paths]
        for path, recording in recordings:
            recording.span(AudioRef(path))
    except reading.AudioError as error:
        raise UserError(f"{key}: {error}. Remove or replace that file.") from error
    return recordings
