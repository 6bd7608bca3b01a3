"""Waveform augmentation. Each utterance comes with a seed that determines every random choice.

Only NumPy is used, because these NumPy operations give the same result with any number of threads. The audio is
therefore the same with or without loader workers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np

from asr_train.audio import reading
from asr_train.audio.reading import load_measured
from asr_train.core.errors import UserError
from asr_train.core.schema import Positive, Range, Share
from asr_train.core.seeds import derive_seed, uniforms
from asr_train.core.utterance import SAMPLE_RATE, AudioRef

Recordings = dict[str, reading.Recording]  # by their paths within a folder
Load = Callable[[AudioRef, int], np.ndarray | None]  # from a recording's part and its number of samples
Decibels = Annotated[float, Range("a number from -200 to 200", -200, 200)]


@dataclass(frozen=True)
class AugmentConfig:
    speeds: list[Positive] = field(default_factory=lambda: [0.9, 1.0, 1.1])
    gain_db: Annotated[float, Range("a number from 0 to 200", 0, 200)] = 0.0
    noise_dir: str | None = None
    noise_probability: Share = 0.5
    noise_min_snr_db: Decibels = 5.0
    noise_max_snr_db: Decibels = 20.0
    reverb_dir: str | None = None
    reverb_probability: Share = 0.3

    def __post_init__(self) -> None:
        if not self.speeds or not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise UserError("data.augment.speeds must list speeds from 0.5 to 2. [1.0] turns speed perturbation off.")
        if self.noise_min_snr_db > self.noise_max_snr_db:
            raise UserError("data.augment.noise_min_snr_db is above noise_max_snr_db. Swap them.")


class Augmenter:
    """Applies reverberation, then noise, then gain. The epoch plan chooses the speed, since that changes the length."""

    def __init__(self, config: AugmentConfig, known: Mapping[str, Recordings] | None = None) -> None:
        """`known` has what `listed` gave earlier. Files that are away now are then still counted in."""
        self.config = config
        known = known or {}
        self.listed = {
            "noise_dir": _recordings(config.noise_dir, "noise_dir", known.get("noise_dir", {})),
            "reverb_dir": _recordings(config.reverb_dir, "reverb_dir", known.get("reverb_dir", {})),
        }
        self.noises = _with_paths(config.noise_dir, self.listed["noise_dir"])
        self.responses = _with_paths(config.reverb_dir, self.listed["reverb_dir"])

    @property
    def fingerprint(self) -> int:
        return derive_seed([(Path(path).name, *recording) for path, recording in self.noises + self.responses])

    def __call__(self, samples: np.ndarray, seed: int, load: Load = load_measured) -> np.ndarray:
        """The augmented samples. If `load` gives None for a recording, they go without it."""
        config = self.config
        reverb, room, channel, noisy, noise, place, snr, gain = uniforms(derive_seed(seed, "waveform"), 8).tolist()

        def part_of(recording: reading.Recording, ref: AudioRef) -> np.ndarray | None:
            return load(ref, round(recording.span(ref)[1] * SAMPLE_RATE / recording.rate))

        if self.responses and reverb < config.reverb_probability:
            path, recording = self.responses[int(room * len(self.responses))]
            response = part_of(recording, AudioRef(path, channel=int(channel * recording.channels)))
            if response is not None:
                samples = reverberate(samples, response)
        if self.noises and noisy < config.noise_probability:
            path, recording = self.noises[int(noise * len(self.noises))]
            seconds = len(samples) / SAMPLE_RATE
            start = place * max(0.0, recording.frames / recording.rate - seconds)
            snr_db = config.noise_min_snr_db + snr * (config.noise_max_snr_db - config.noise_min_snr_db)
            added = part_of(recording, AudioRef(path, start, seconds))
            if added is not None:
                samples = add_noise(samples, added, snr_db)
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


def _with_paths(folder: str | None, recordings: Recordings) -> list[tuple[str, reading.Recording]]:
    return sorted((str(Path(folder or "", name)), recording) for name, recording in recordings.items())


def _recordings(folder: str | None, key: str, known: Recordings) -> Recordings:
    """The recordings under the folder of the setting `key`. If they are all `known`, the missing ones count too."""
    if folder is None:
        return {}
    found: Recordings = {}
    for path in sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in reading.USUAL_SUFFIXES):
        name = str(path.relative_to(folder))
        ref = AudioRef(str(path))
        try:
            recording = reading.measure(ref)
            recording.span(ref)  # raises if it holds no audio
            found[name] = recording
        except reading.AudioError as error:
            if name not in known:
                raise UserError(f"data.augment.{key}: {error}. Remove or replace that file.") from error
    if not (found or known):
        raise UserError(f"data.augment.{key}: there is no audio file under {folder}. Name a folder of recordings.")
    if found.items() <= known.items():
        return known
    return found
