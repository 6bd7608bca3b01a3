"""Transcribing and evaluating from Python."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from numbers import Number
from typing import Any, overload

import numpy as np
import soxr
from torch import Tensor

from asr_train.api.streaming import Stream, mono_samples
from asr_train.audio import reading
from asr_train.audio.segmentation import ReadSamples, part_of
from asr_train.core.batch import Row
from asr_train.core.errors import UserError, suggest
from asr_train.core.logs import logging_to_screen
from asr_train.core.schema import build
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.corpus import whole_corpus
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.data.index.cache import open_index
from asr_train.data.loading.evaluation import DEFAULT_BATCH_SECONDS, clip_batches
from asr_train.data.loading.loader import read_part
from asr_train.data.loading.parallel import MOST_PROCESSES
from asr_train.inference import stream, transcribing
from asr_train.inference.config import USUAL_CHUNK_MS, DecodingConfig
from asr_train.inference.corpus import transcribe_batch
from asr_train.inference.transcriber import Transcriber
from asr_train.storage.files import cache_folder
from asr_train.text.normalise import NAMED

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Audio = PathLike | np.ndarray | Tensor


class LoadedModel:
    def __init__(self, model: transcribing.OpenModel) -> None:
        self._transcriber = model.transcriber
        self._forward = model.forward

    @overload
    def transcribe(self, audio: Audio, sample_rate: int = ..., language: str | None = ...) -> str: ...
    @overload
    def transcribe(
        self, audio: list[Any] | tuple[Any, ...], sample_rate: int = ..., language: str | None = ...
    ) -> list[str]: ...

    def transcribe(self, audio: Any, sample_rate: int = SAMPLE_RATE, language: str | None = None) -> str | list[str]:
        """`audio` is a file's path, or mono floating-point samples in [-1, 1] at `sample_rate`, of any length.

        A list of such clips is transcribed in batches, and gives a list of texts in the same order.
        """
        _require_rate(sample_rate)
        audio = list(audio) if isinstance(audio, Iterator) else audio
        is_list = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], Number))
        model = self._transcriber.model
        texts: dict[int, str] = {}
        try:
            clips = [
                _clip(each, place, sample_rate, language) for place, each in enumerate(audio if is_list else [audio])
            ]
            for loaded in clip_batches([row for row, _ in clips], [read for _, read in clips], model):
                found = transcribe_batch(loaded, self._transcriber, self._forward)
                if found.unreadable:
                    raise UserError(f"{found.unreadable[0].cause}: {found.unreadable[0].detail}")
                texts |= {place: transcript.text for place, transcript in found.transcripts.items()}
        except reading.AudioError as error:
            raise UserError(str(error)) from error
        if is_list:
            return [texts[place] for place in range(len(clips))]
        return texts[0]

    def stream(
        self, chunk_ms: int | None = None, sample_rate: int = SAMPLE_RATE, endpoint_ms: int | None = None
    ) -> Stream:
        """For audio that is still arriving. By default, the chunks are as the model was loaded with, or of 320 ms."""
        _require_rate(sample_rate)
        transcriber = self._transcriber
        own = self._transcriber.config
        given = {"chunk_ms": chunk_ms, "endpoint_ms": endpoint_ms}
        values = asdict(own) | {"chunk_ms": own.chunk_ms or USUAL_CHUNK_MS}
        config = build(DecodingConfig, values | {key: value for key, value in given.items() if value is not None})
        transcriber = transcriber if config == own else Transcriber(transcriber.model, config)
        return Stream(stream.Stream(transcriber, self._forward), sample_rate)


def load(
    model: PathLike,
    device: str = "cpu",
    trust_code: bool = False,
    *,
    precision: str = "fp32",
    weights_from: Paths = (),
    **decoding: Any,
) -> LoadedModel:
    """`model` is what the commands take. Keywords such as `method` and `beam` replace its stored decoding settings."""
    choice = transcribing.ModelChoice(
        _model_name(model), trust_code, None, _with_paths_as_text(decoding), precision, _listed(weights_from)
    )
    return LoadedModel(transcribing.open_for_decoding(choice, transcribing.choose_device(device)))


def evaluate(
    model: PathLike,
    data: Paths,
    *,
    device: str = "auto",
    precision: str = "fp32",
    workers: int | None = None,
    trust_code: bool = False,
    language: str | None = None,
    normaliser: str | None = None,
    batch_seconds: float = DEFAULT_BATCH_SECONDS,
    format: str | None = None,
    audio_root: PathLike | None = None,
    channel: int | None = None,
    allow_commands: bool = False,
    allow_remote: bool = False,
    subset: str | None = None,
    split: str | None = None,
    columns: dict[str, str] | None = None,
    weights_from: Paths = (),
    **decoding: Any,
) -> dict[str, Any]:
    """Returns what `asr-train evaluate --json` prints. The keywords are that command's flags."""
    paths = _listed(data)
    if not paths:
        raise UserError("There are no data to evaluate on. Name a manifest or a folder.")
    transcribing.require_data(paths)
    if normaliser not in (None, *NAMED):
        raise UserError(f"There is no normaliser '{normaliser}'. {suggest(str(normaliser), NAMED)}")
    if not batch_seconds > 0:
        raise UserError(f"batch_seconds is {batch_seconds}, but must be above 0.")
    if workers is not None and not (isinstance(workers, int) and 0 <= workers <= MOST_PROCESSES):
        raise UserError(f"workers is {workers!r}, but must be a whole number from 0 to {MOST_PROCESSES}.")
    root = None if audio_root is None else os.fspath(audio_root)
    options = ReadOptions(
        format,
        root,
        channel,
        allow_commands,
        columns=columns,
        subset=subset,
        split=split,
        use="test",
        allow_remote=allow_remote,
    )
    choice = transcribing.ModelChoice(
        _model_name(model), trust_code, language, _with_paths_as_text(decoding), precision, _listed(weights_from)
    )
    with logging_to_screen():
        opened = transcribing.open_for_decoding(choice, transcribing.choose_device(device))
        corpora = [whole_corpus(path, open_index(path, options, cache_folder())) for path in paths]
        text = NAMED[normaliser] if normaliser else opened.metadata.text
        result = transcribing.evaluate(opened, corpora, text, opened.batching(batch_seconds, workers)).result
    return json.loads(json.dumps(result))  # with lists for tuples, as the command's reader gets them


def _require_rate(sample_rate: int) -> None:
    if not sample_rate > 0:
        raise UserError(f"sample_rate is {sample_rate}, but must be above 0.")


def _listed(paths: Paths) -> list[str]:
    given: Sequence[PathLike] = [paths] if isinstance(paths, str | os.PathLike) else paths
    return list(dict.fromkeys(os.fspath(each) for each in given))


def _with_paths_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}


def _model_name(model: PathLike | None) -> str:
    if model is None:
        raise UserError(
            "The model is None, which `train` gives for a run that has not finished. Name its folder instead."
        )
    return os.fspath(model)


def _clip(audio: Any, place: int, sample_rate: int, language: str | None) -> tuple[Row, ReadSamples]:
    """A row, and the function that reads parts of it."""
    read: ReadSamples
    if isinstance(audio, str | os.PathLike):
        ref = AudioRef(os.fspath(audio))
        frames, rate, _ = reading.measure(ref)
        row = Row(Utterance(ref.path, ref, language=language), round(frames * SAMPLE_RATE / rate), place=place)
        read = partial(read_part, row)
    else:
        samples = soxr.resample(mono_samples(audio), sample_rate, SAMPLE_RATE)
        row = Row(Utterance(f"clip {place}", AudioRef(""), language=language), len(samples), place=place)
        read = partial(part_of, samples)
    if row.samples < SHORTEST_SAMPLES:
        raise UserError(f"The audio of {row.utterance.id} is under 0.025 s, which is too short to transcribe.")
    return row, read
