"""Opens a model in Python, to transcribe files, samples and streams."""

import os
from collections.abc import Callable, Iterator
from itertools import starmap
from numbers import Number
from typing import Any, TypeVar, overload

import numpy as np
import soxr
from torch import Tensor

from asr_train.api.options import DECODING, PathLike, Paths, model_name, path_list, require_known, with_paths_as_text
from asr_train.api.results import Recognition
from asr_train.api.samples import has_its_rate, mono_samples
from asr_train.api.streaming import Stream
from asr_train.api.tables import is_table
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.inference.config import goes_with
from asr_train.inference.corpus import open_stream
from asr_train.inference.options import ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel, open_for_decoding
from asr_train.inference.transcript import Transcript

Audio = PathLike | np.ndarray | Tensor
T = TypeVar("T")


class LoadedModel:
    """A model that is ready to transcribe. `load` makes it."""

    def __init__(self, opened: OpenModel, settings: dict[str, Any]) -> None:
        self._opened = opened
        self._settings = settings
        self._transcriber = opened.transcriber(settings)

    @overload
    def transcribe(self, audio: Audio, sample_rate: int = ..., language: str | None = ...) -> str: ...
    @overload
    def transcribe(
        self, audio: list[Any] | tuple[Any, ...], sample_rate: int = ..., language: str | None = ...
    ) -> list[str]: ...

    def transcribe(self, audio: Any, sample_rate: int = SAMPLE_RATE, language: str | None = None) -> str | list[str]:
        """Returns the text of a file, or of floating-point samples in [-1, 1] as [frames] or [frames, channels].

        A list of such clips is transcribed in batches, and gives a list of texts in the same order. `language` is that
        of the speech, or "auto" to detect it; by default it is the one given to `load`, or else the model's own.
        """
        return self._of_each(audio, sample_rate, self._transcriber, language, lambda transcript, _: transcript.text)

    @overload
    def recognise(
        self, audio: Audio, sample_rate: int = ..., language: str | None = ..., **decoding: Any
    ) -> Recognition: ...
    @overload
    def recognise(
        self, audio: list[Any] | tuple[Any, ...], sample_rate: int = ..., language: str | None = ..., **decoding: Any
    ) -> list[Recognition]: ...

    def recognise(
        self, audio: Any, sample_rate: int = SAMPLE_RATE, language: str | None = None, **decoding: Any
    ) -> Recognition | list[Recognition]:
        """As `transcribe`, with words, times, language and confidence. Keywords such as `beam` hold for this call."""
        require_known(decoding, [*DECODING, "sample_rate"])
        if decoding:
            transcriber = self._opened.transcriber(self._settings_with(with_paths_as_text(decoding)), detailed=True)
        else:
            transcriber = self._transcriber.with_options(confidence=True, word_times=True)
        return self._of_each(audio, sample_rate, transcriber, language, Recognition.of)

    def stream(
        self,
        chunk_ms: int | None = None,
        sample_rate: int = SAMPLE_RATE,
        endpoint_ms: int | None = None,
        language: str | None = None,
    ) -> Stream:
        """Opens a stream for audio that is still arriving. By default its chunks are as loaded, or the usual ones."""
        _require_rate(sample_rate)
        given = {"chunk_ms": chunk_ms, "endpoint_ms": endpoint_ms}
        transcriber, forward = self._opened.in_language(self._transcriber, language)
        transcriber = transcriber.for_a_stream(**{key: each for key, each in given.items() if each is not None})
        return Stream(open_stream(transcriber, forward), sample_rate)

    def _settings_with(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The settings given to `load`, with a call's. Those of another search go with it."""
        settings = self._settings
        if "method" in changes:
            settings = {key: value for key, value in settings.items() if goes_with(key, changes["method"])}
        return settings | changes

    def _of_each(
        self,
        audio: Any,
        sample_rate: int,
        transcriber: Transcriber,
        language: str | None,
        result: Callable[[Transcript, float], T],
    ) -> T | list[T]:
        _require_rate(sample_rate)
        if is_table(audio):
            raise UserError(
                "This takes clips. For a table, pass its column of audio, or call asr_train.api.transcribe."
            )
        if isinstance(audio, Iterator) or hasattr(audio, "to_list"):  # or a DataFrame's column
            audio = list(audio)
        is_one = _is_one_clip(audio)
        clips = [_as_clip(each, sample_rate) for each in ([audio] if is_one else audio)]
        results = list(starmap(result, self._opened.transcribe_clips(clips, transcriber, language)))
        if is_one:
            return results[0]
        return results


def load(
    model: PathLike,
    device: str = "cpu",
    trust_code: bool = False,
    *,
    precision: str = "fp32",
    weights_from: Paths = (),
    **decoding: Any,
) -> LoadedModel:
    """Opens what the commands take as MODEL. Keywords such as `method` and `beam` replace its decoding settings.

    `language` serves the calls that name none.
    """
    choice = ModelChoice(model_name(model), trust_code, path_list(weights_from), str(device), precision)
    opened = open_for_decoding(choice)
    return LoadedModel(opened, with_paths_as_text(decoding))


def _require_rate(sample_rate: int) -> None:
    if not sample_rate > 0:
        raise UserError(f"sample_rate is {sample_rate}, but must be above 0.")


def _is_one_clip(audio: Any) -> bool:
    if has_its_rate(audio) or not isinstance(audio, list | tuple):
        return True
    return bool(audio) and isinstance(audio[0], Number)


def _as_clip(audio: Any, sample_rate: int) -> AudioRef | np.ndarray:
    if isinstance(audio, str | os.PathLike):
        return AudioRef(os.fspath(audio))
    if has_its_rate(audio):
        audio, sample_rate = audio
        _require_rate(sample_rate)
    samples: np.ndarray = soxr.resample(mono_samples(audio, sample_rate), sample_rate, SAMPLE_RATE)
    return samples
