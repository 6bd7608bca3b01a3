"""The commands as Python functions. Each keyword is the command's flag of that name.

Wherever they take data, those may be a path, a DataFrame, a `datasets.Dataset` or a list of dicts.
"""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from asr_train.api.options import (
    Data,
    PathLike,
    Paths,
    model_name,
    optional_path,
    path_list,
    read_options,
    split_options,
    text_list,
)
from asr_train.api.results import AlignmentResult, AuditResult, ExportResult, Printed
from asr_train.api.tables import is_table, path_of, paths_of
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.export.formats import ExportOptions
from asr_train.inference.cutting import Limits
from asr_train.inference.options import EACH_CHANNEL, DecodingOptions
from asr_train.models.locating import forget_branches
from asr_train.scoring import results
from asr_train.tools import adapt as adapting
from asr_train.tools import alignment, corpora, decoding, models, texts
from asr_train.tools import compare as comparing
from asr_train.tools.audit import audit as audit_corpus

logger = logging.getLogger(__name__)


def transcribe(model: PathLike, data: Data, *, nbest: int | None = None, **options: Any) -> list[dict[str, Any]]:
    """Returns the rows that `asr-train transcribe --json` prints. The options are those of `evaluate`.

    With `channel="each"`, each channel is a speaker.
    """
    each_channel = options.get("channel") == EACH_CHANNEL
    if each_channel:
        del options["channel"]
    given = split_options(model, options)
    settings = replace(given.decoding, each_channel=each_channel)
    with logging_to_screen():
        found = decoding.transcribe(given.model, paths_of(data), given.reading, settings, True, nbest)
        return [row for corpus in found for row in corpus.json_rows(nbest)]


def evaluate(
    model: PathLike,
    data: Data,
    *,
    normaliser: str | None = None,
    by: str | Sequence[str] = (),
    hypotheses: PathLike | None = None,
    alignments: PathLike | None = None,
    save_decoding: bool = False,
    **options: Any,
) -> Printed:
    """Transcribes and scores one set or a list of them, and returns what `asr-train evaluate --json` prints.

    Audio that cannot be read is not scored: `complete` is then false, and `missing_ids` names it.

    The options are these, here and for `compare`, `align` and `audit`:
    - of the model: device, precision, trust_code, weights_from
    - of decoding: batch_seconds, workers, and settings such as method, beam, lm and hotwords
    - of reading: format, audio_root, channel, allow_commands, allow_remote, subset, split, columns
    """
    given = split_options(model, options)
    outputs = decoding.EvaluationOutputs(optional_path(hypotheses), optional_path(alignments), save_decoding)
    with logging_to_screen():
        names = {path: name for name, path in _named_sets(data).items()}
        result = decoding.evaluate(
            given.model, list(names), given.reading, given.decoding, outputs, normaliser, by=text_list(by)
        )
        result["by_corpus"] = {names.get(path, path): part for path, part in result["by_corpus"].items()}
        if not result["complete"]:
            logger.warning("%s", results.incompleteness(result))
    return Printed(result, results.describe(result).split("\n"))


def compare(
    models: Paths,
    on: Data,
    *,
    normaliser: str = "none",
    by: str | Sequence[str] = (),
    glossary: PathLike | Sequence[str] | None = None,
    require: str | Sequence[str] = (),
    page: PathLike | None = None,
    no_audio: bool = False,
    fresh: bool = False,
    **options: Any,
) -> Printed:
    """Scores models against the first, and returns what `asr-train compare --json` prints.

    `on` is one set, a list of them, or a mapping from their names to them. A requirement that is not met raises
    nothing: `passed` is then false.
    """
    if isinstance(models, str | os.PathLike):
        models = [models]
    if isinstance(models, Mapping):
        raise UserError("The models are a dict, but go by their own names or paths. Give those as a list.")
    if isinstance(glossary, os.PathLike):
        glossary = os.fspath(glossary)
    names = [model_name(model) for model in models]
    given = split_options("", options)
    questions = comparing.Questions(
        normaliser, text_list(by), True, glossary, text_list(require), optional_path(page), not no_audio
    )
    with logging_to_screen():
        sets = _named_sets(on)
        found = comparing.compare(names, sets, given.model, given.reading, given.decoding, questions, fresh)
    return Printed(found.as_json(), found.summary())


def _named_sets(data: Data) -> dict[str, str]:
    """Each set's path by its name. One in memory is called `data`, or among several by its place, as in `data2`."""
    if isinstance(data, Mapping):
        if any(isinstance(each, list) and not is_table(each) for each in data.values()):
            raise UserError("A dict names sets of data. If this one holds columns, make a DataFrame of it.")
        return {str(name): path_of(each) for name, each in data.items()}
    if is_table(data):
        return {"data": path_of(data)}
    if isinstance(data, str) or not isinstance(data, Iterable):
        data = [data]
    data = list(data)
    paths = [path_of(each) for each in data]
    return {f"data{place + 1}" if is_table(data[place]) else path: path for place, path in enumerate(paths)}


def score(
    reference: Data,
    hypotheses: Data,
    other: Data = None,
    *,
    normaliser: str = "none",
    language: str | None = None,
    ids: bool | None = None,
    hotwords: PathLike | None = None,
    alignments: PathLike | None = None,
    **reading: Any,
) -> Printed:
    """Scores one system's transcripts or two systems', and returns what `asr-train score --json` prints."""
    options = texts.TextOptions(normaliser, language, ids, read_options(reading))
    with logging_to_screen():
        systems = [path_of(each) for each in (hypotheses, other) if each is not None]
        files = {"hotwords": optional_path(hotwords), "alignments": optional_path(alignments)}
        result = texts.score(path_of(reference), systems, options, ("corpus", "speaker"), **files)
    return Printed(result.as_json(), result.describe().split("\n"))


def check(
    data: Data,
    *,
    model: PathLike | None = None,
    quick: bool = False,
    trust_code: bool = False,
    weights_from: Paths = (),
    **reading: Any,
) -> Printed:
    """Finds the flaws in data, and returns what `asr-train check --json` prints. Reading is as for `evaluate`."""
    options = read_options(reading)
    with logging_to_screen(), _opening_a_model():
        paths = paths_of(data)
        if not paths:
            raise UserError("There are no data to check. Name a manifest or a folder.")
        result = corpora.check(paths, options, quick, optional_path(model), trust_code, path_list(weights_from))
    return Printed(result.as_json(), result.describe().split("\n"))


def list_utterances(data: Data, **reading: Any) -> list[dict[str, Any]]:
    """Returns the utterances as they are read, as the rows of a manifest."""
    with logging_to_screen():
        return [json.loads(line) for line in corpora.list_utterances(path_of(data), read_options(reading))]


def pack(
    data: Data, out: PathLike, *, shard_size: int = 1000, skip_unusable: bool = False, **reading: Any
) -> corpora.PackResult:
    """Writes indexed tar shards into the new folder `out`."""
    if not (isinstance(shard_size, int) and shard_size > 0):
        raise UserError(f"shard_size is {shard_size!r}, but must be a whole number above 0.")
    with logging_to_screen():
        return corpora.pack(path_of(data), os.fspath(out), read_options(reading), shard_size, skip_unusable)


def ngram(
    data: Data,
    out: PathLike,
    *,
    order: int = 3,
    normaliser: str = "none",
    language: str | None = None,
    ids: bool | None = None,
    **reading: Any,
) -> int:
    """Writes an ARPA language model, and returns the number of its sentences."""
    if order not in range(2, 7):
        raise UserError(f"order is {order!r}, but must be from 2 to 6.")
    options = texts.TextOptions(normaliser, language, ids, read_options(reading))
    with logging_to_screen():
        return texts.ngram(paths_of(data), os.fspath(out), options, order)


def align(
    model: PathLike,
    data: Data,
    out: PathLike,
    *,
    max_seconds: float = Limits.max_seconds,
    min_confidence: float = Limits.min_confidence,
    **options: Any,
) -> AlignmentResult:
    """Cuts long recordings by their transcripts into the manifest `out`. Returns its rows, and what was left out."""
    limits = Limits(max_seconds, min_confidence)
    given = split_options(model, options)
    with logging_to_screen():
        path = path_of(data, output=os.fspath(out))
        return AlignmentResult(
            *alignment.align(given.model, path, os.fspath(out), given.reading, given.decoding, limits)
        )


def audit(
    model: PathLike,
    data: Data,
    *,
    max_score: float | None = None,
    page: PathLike | None = None,
    clean: PathLike | None = None,
    **options: Any,
) -> AuditResult:
    """Ranks transcripts by how likely they are to be wrong."""
    given = split_options(model, options)
    outputs = (optional_path(page), optional_path(clean))
    with logging_to_screen():
        path = path_of(data, output=optional_path(clean))
        return AuditResult(*audit_corpus(given.model, path, given.reading, given.decoding, max_score, *outputs))


def average(
    run: PathLike,
    out: PathLike,
    *,
    best: int | None = None,
    last: int | None = None,
    steps: Sequence[int] | None = None,
) -> list[int]:
    """Averages a run's checkpoints into the new model folder `out`, and returns their steps."""
    given = [each for each in (best, last, steps) if each is not None]
    if len(given) > 1 or not all(given) or min(best or 1, last or 1) < 1:
        raise UserError("Give at most one of best, last and steps, and let it name at least one checkpoint.")
    with logging_to_screen(), _opening_a_model():
        return models.average(os.fspath(run), os.fspath(out), best, last, steps)


def adapt(
    model: PathLike,
    out: PathLike,
    *,
    text: Paths = (),
    glossary: PathLike | None = None,
    valid: Data = None,
    language: str | None = None,
    normaliser: str | None = None,
    **options: Any,
) -> Printed:
    """Writes a model that knows a domain's text and terms into the new folder `out`.

    It returns what `asr-train adapt --json` prints. The options are those of the model and of reading.
    """
    given = split_options(model, options)
    if given.decoding != DecodingOptions():
        raise UserError("`adapt` chooses the decoding settings itself. `evaluate` with save_decoding changes them.")
    with logging_to_screen(), _opening_a_model():
        sets = [] if valid is None else list(_named_sets(valid).values())
        sources = adapting.Sources(path_list(text), optional_path(glossary), sets)
        result = adapting.adapt(given.model, os.fspath(out), sources, given.reading, language, normaliser)
    return Printed(result, adapting.describe(result).split("\n"))


def export(
    model: PathLike,
    out: PathLike,
    format: str,
    *,
    adapter: bool = False,
    chunk_ms: int | Literal["none"] | None = None,
    int8: bool = False,
    check_on: Data = None,
    method: str | None = None,
    lm: Literal["none"] | None = None,
    hotwords: Literal["none"] | None = None,
    language: str | None = None,
    trust_code: bool = False,
    weights_from: Paths = (),
) -> ExportResult:
    """Writes a model into the new folder `out`, for use without this package."""
    with logging_to_screen(), _opening_a_model():
        speech = None if check_on is None else path_of(check_on)
        options = ExportOptions(adapter, chunk_ms, int8, speech, method, lm, hotwords, language)
        moved = path_list(weights_from)
        return ExportResult(*models.export(model_name(model), os.fspath(out), format, options, trust_code, moved))


def report(
    runs: Paths, *, out: PathLike | None = None, png: PathLike | None = None, no_audio: bool = False
) -> list[Path]:
    """Writes one page about one or several runs, and returns the paths of what it wrote."""
    from asr_train.tools.report import report as write_report  # slow to import

    if not path_list(runs):
        raise UserError("There are no runs to report on. Name a run's folder.")
    with logging_to_screen():
        return write_report(path_list(runs), optional_path(out), optional_path(png), not no_audio)


@contextmanager
def _opening_a_model() -> Iterator[None]:
    """Looks the Hub's branches up anew, and keeps a model's initial weights from moving the caller's generator."""
    forget_branches()
    with torch.random.fork_rng(devices=()):
        yield
