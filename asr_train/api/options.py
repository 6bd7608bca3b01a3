"""Turns a call's keywords into the options that the command line makes of its flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, suggest
from asr_train.data.formats.source import ReadOptions
from asr_train.inference.config import DecodingConfig
from asr_train.inference.options import DecodingOptions, ModelChoice

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Data = Any  # a path, a DataFrame, a datasets.Dataset or a list of dicts

READING = ("format", "audio_root", "channel", "allow_commands", "allow_remote", "subset", "split", "columns")
DECODING = ("language", *(each.name for each in fields(DecodingConfig)))
_OTHERS = ("device", "precision", "trust_code", "weights_from", "batch_seconds", "workers", "normaliser")


class Options(NamedTuple):
    model: ModelChoice
    reading: ReadOptions
    decoding: DecodingOptions


def split_options(model: PathLike, keywords: dict[str, Any]) -> Options:
    """Sorts a call's keywords by what they concern. Any that is left over must be a decoding setting."""
    remaining = with_paths_as_text(keywords)

    def take(*names: str) -> dict[str, Any]:
        return {name: remaining.pop(name) for name in names if name in remaining}

    choice = ModelChoice(
        model_name(model),
        weights_from=path_list(remaining.pop("weights_from", ())),
        device=str(remaining.pop("device", "auto")),
        **take("trust_code", "precision"),
    )
    reading = read_options(take(*READING))
    batching = take("batch_seconds", "workers")
    require_known(remaining, [*DECODING, *READING, *_OTHERS])
    return Options(choice, reading, DecodingOptions(remaining, **batching))


def read_options(keywords: dict[str, Any]) -> ReadOptions:
    """Checks what the command line's parser checks of these options."""
    require_known(keywords, READING)
    channel = keywords.get("channel")
    if channel is not None and not (isinstance(channel, Integral) and int(channel) >= 0):
        raise UserError(f"channel is {channel!r}, but must be a whole number, counted from 0.")
    columns = keywords.get("columns")
    if columns is not None and not isinstance(columns, Mapping):
        raise UserError(f"columns is {columns!r}, but must be a mapping such as {{'text': 'raw_text'}}.")
    return ReadOptions(**with_paths_as_text(keywords))


def require_known(keywords: dict[str, Any], known: Sequence[str]) -> None:
    unknown = [key for key in keywords if key not in known]
    if unknown:
        raise UserError(f"There is no option '{unknown[0]}'. {suggest(unknown[0], known)}")


def model_name(model: PathLike | None) -> str:
    if model is None:
        raise UserError(
            "The model is None, which `train` gives for a run that has not finished. Name its folder instead."
        )
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"A model is a name or a path, such as a result's `model`, and not a {type(model).__name__}.")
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


def text_list(texts: str | Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    return list(texts)
