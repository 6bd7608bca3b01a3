"""The commands as Python functions. Each keyword is the command's flag of that name."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch

from asr_train.core.errors import UserError, suggest
from asr_train.core.logs import logging_to_screen
from asr_train.data.formats.source import ReadOptions
from asr_train.export.formats import ExportOptions
from asr_train.inference.cutting import Limits
from asr_train.inference.transcribing import DecodingOptions, ModelChoice
from asr_train.models.hub import forget_branches
from asr_train.scoring.results import incompleteness
from asr_train.tools import alignment, corpora, decoding, models
from asr_train.tools.audit import AuditResult
from asr_train.tools.audit import audit as audit_corpus

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_READING = ("format", "audio_root", "channel", "allow_commands", "allow_remote", "subset", "split", "columns")


def evaluate(model: PathLike, data: Paths, *, normaliser: str | None = None, **options: Any) -> dict[str, Any]:
    """Transcribes and scores data, and returns what `asr-train evaluate --json` prints.

    Audio that cannot be read is not scored: `complete` is then false, and `missing_ids` names it.

    The options are these, here and for `align` and `audit`:
    - of the model: device, precision, trust_code, weights_from
    - of decoding: batch_seconds, workers, and settings such as method, beam, lm and hotwords
    - of reading: format, audio_root, channel, allow_commands, allow_remote, subset, split, columns
    """
    given = _split_options(model, options)
    with logging_to_screen():
        result = decoding.evaluate(
            given.model, path_list(data), given.reading, given.decoding, decoding.EvaluationOutputs(), normaliser
        )
        if not result["complete"]:
            logger.warning("%s", incompleteness(result))
    return _as_printed(result)


def check(
    data: Paths,
    *,
    model: PathLike | None = None,
    quick: bool = False,
    trust_code: bool = False,
    weights_from: Paths = (),
    **reading: Any,
) -> dict[str, Any]:
    """Finds the flaws in data, and returns what `asr-train check --json` prints. Reading is as for `evaluate`."""
    paths = path_list(data)
    if not paths:
        raise UserError("There are no data to check. Name a manifest or a folder.")
    unknown = [key for key in reading if key not in _READING]
    if unknown:
        raise UserError(f"check has no option '{unknown[0]}'. {suggest(unknown[0], _READING)}")
    read_options = _read_options(with_paths_as_text(reading))
    with logging_to_screen(), _opening_a_model():
        result = corpora.check(paths, read_options, quick, optional_path(model), trust_code, path_list(weights_from))
    return _as_printed(result.as_json())


def align(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    max_seconds: float = Limits.max_seconds,
    min_confidence: float = Limits.min_confidence,
    **options: Any,
) -> alignment.AlignmentResult:
    """Cuts long recordings by their transcripts into the manifest `out`. Returns its rows, and what was left out."""
    limits = Limits(max_seconds, min_confidence)
    given = _split_options(model, options)
    with logging_to_screen():
        return alignment.align(given.model, _one_corpus(data), os.fspath(out), given.reading, given.decoding, limits)


def audit(
    model: PathLike,
    data: PathLike,
    *,
    max_score: float | None = None,
    page: PathLike | None = None,
    clean: PathLike | None = None,
    **options: Any,
) -> AuditResult:
    """Ranks transcripts by how likely they are to be wrong."""
    given = _split_options(model, options)
    with logging_to_screen():
        return audit_corpus(
            given.model,
            _one_corpus(data),
            given.reading,
            given.decoding,
            max_score,
            optional_path(page),
            optional_path(clean),
        )


def export(
    model: PathLike,
    out: PathLike,
    format: str,
    *,
    adapter: bool = False,
    chunk_ms: int | Literal["none"] | None = None,
    int8: bool = False,
    check_on: PathLike | None = None,
    method: str | None = None,
    lm: Literal["none"] | None = None,
    hotwords: Literal["none"] | None = None,
    trust_code: bool = False,
    weights_from: Paths = (),
) -> models.ExportResult:
    """Writes a model into the new folder `out`, for use without this package."""
    options = ExportOptions(adapter, chunk_ms, int8, optional_path(check_on), method, lm, hotwords)
    with logging_to_screen(), _opening_a_model():
        return models.export(model_name(model), os.fspath(out), format, options, trust_code, path_list(weights_from))


@contextmanager
def _opening_a_model() -> Iterator[None]:
    """Looks the Hub's branches up anew, and keeps a model's initial weights from moving the caller's generator."""
    forget_branches()
    with torch.random.fork_rng(devices=()):
        yield


class _Options(NamedTuple):
    model: ModelChoice
    reading: ReadOptions
    decoding: DecodingOptions


def _split_options(model: PathLike, keywords: dict[str, Any]) -> _Options:
    """Sorts a call's keywords by what they concern. Any that is left over must be a decoding setting."""
    remaining = with_paths_as_text(keywords)

    def take(*names: str) -> dict[str, Any]:
        return {name: remaining.pop(name) for name in names if name in remaining}

    choice = ModelChoice(
        model_name(model),
        weights_from=path_list(remaining.pop("weights_from", ())),
        device=remaining.pop("device", "auto"),
        **take("trust_code", "precision"),
    )
    reading = _read_options(take(*_READING))
    batching = take("batch_seconds", "workers")
    return _Options(choice, reading, DecodingOptions(remaining, **batching))


def _read_options(keywords: dict[str, Any]) -> ReadOptions:
    """Checks what the command line's parser checks of these options."""
    channel = keywords.get("channel")
    if channel is not None and not (isinstance(channel, Integral) and int(channel) >= 0):
        raise UserError(f"channel is {channel!r}, but must be a whole number, counted from 0.")
    columns = keywords.get("columns")
    if columns is not None and not isinstance(columns, Mapping):
        raise UserError(f"columns is {columns!r}, but must be a mapping such as {{'text': 'raw_text'}}.")
    return ReadOptions(**keywords)


def _one_corpus(data: PathLike) -> str:
    if not isinstance(data, str | os.PathLike):
        raise UserError(f"The data must be one path, and not a {type(data).__name__}. Make a call for each corpus.")
    return os.fspath(data)


def model_name(model: PathLike | None) -> str:
    if model is None:
        raise UserError(
            "The model is None, which `train` gives for a run that has not finished. Name its folder instead."
        )
    return os.fspath(model)


def optional_path(path: PathLike | None) -> str | None:
    if path is None:
        return None
    return os.fspath(path)


def path_list(paths: Paths) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return list(dict.fromkeys(os.fspath(path) for path in paths))


def with_paths_as_text(keywords: dict[str, Any]) -> dict[str, Any]:
    paths = {key: os.fspath(value) for key, value in keywords.items() if isinstance(value, os.PathLike)}
    return keywords | paths


def _as_printed(result: dict[str, Any]) -> dict[str, Any]:
    """Returns a result as the reader of a command's JSON gets it, with lists for tuples."""
    printed: dict[str, Any] = json.loads(json.dumps(result))
    return printed
