"""Loading a model and transcribing with it, from Python."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from asr_train.audio import reading
from asr_train.checkpoint.layout import find_model
from asr_train.core.batch import Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.indexing import SHORTEST_SAMPLES
from asr_train.data.loader import read_part
from asr_train.decoding.config import stored_decoding
from asr_train.decoding.transcribe import Transcriber, plain_forward
from asr_train.models.loading import open_model


class LoadedModel:
    def __init__(self, transcriber: Transcriber) -> None:
        self._transcriber = transcriber

    def transcribe(self, audio: Any, sample_rate: int = SAMPLE_RATE, language: str | None = None) -> str:
        """`audio` is a file's path, or mono floating-point samples in [-1, 1] at `sample_rate`, of any length."""
        try:
            if isinstance(audio, str | os.PathLike):
                ref = AudioRef(os.fspath(audio))
                frames, rate, _ = reading.measure(ref)
                row = Row(Utterance("audio", ref, language=language), round(frames * SAMPLE_RATE / rate))
                read: Any = partial(read_part, row)
            else:
                samples = np.asarray(audio)
                if samples.ndim != 1 or samples.dtype.kind != "f":
                    raise UserError("Samples must be one channel of floating-point numbers from -1 to 1.")
                samples = soxr.resample(samples.astype(np.float32), sample_rate, SAMPLE_RATE)
                row = Row(Utterance("audio", AudioRef(""), language=language), len(samples))
                read = partial(_part, samples)
            if row.samples < SHORTEST_SAMPLES:
                raise UserError("The audio is under 0.025 s, which is too short to transcribe.")
            return self._transcriber.in_pieces(row, read, plain_forward(self._transcriber.model)).text
        except reading.AudioError as error:
            raise UserError(str(error)) from error


def load(model: str | os.PathLike[str], device: str = "cpu", trust_code: bool = False, **decoding: Any) -> LoadedModel:
    """`model` is what the commands take. Keywords such as `method` and `beam` replace its stored decoding settings."""
    name = find_model(os.fspath(model))
    recogniser, card = open_model(name, trust_code)
    return LoadedModel(Transcriber(recogniser.to(device), stored_decoding(card.decoding, Path(name), decoding)))


def _part(samples: np.ndarray, start: int, count: int) -> np.ndarray:
    return samples[start : start + count]
