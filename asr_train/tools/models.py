"""Makes a model from others: the average of a run's checkpoints, or an export for another runtime."""

import gc
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr_train.audio.reading import AudioError, load
from asr_train.checkpoint import averaging, layout
from asr_train.config.stored import read_config, read_record
from asr_train.core.errors import UserError, counted
from asr_train.core.schema import build
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.export.base import Exporter, ExportRequest, Written
from asr_train.export.copying import copy_example
from asr_train.export.decoding import write_decoding
from asr_train.export.formats import FORMATS, ExportOptions, exporter_for, require_possible
from asr_train.export.parakeet import is_parakeet
from asr_train.export.proof import Proof, expected_of, own_speech, prove
from asr_train.inference.config import stored_decoding
from asr_train.inference.transcriber import Transcriber
from asr_train.models.store.card import describe_decoding, write_card
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata, read_metadata
from asr_train.models.store.privacy import clean_configs
from asr_train.storage.outputs import Outputs
from asr_train.storage.run_files import CONFIG, FINAL, saved_steps
from asr_train.storage.stores import is_url
from asr_train.storage.writing import new_folder

logger = logging.getLogger(__name__)

DEFAULT_BEST = 5
_TEST_CLIPS = 10
_LONGEST_TEST_CLIP = 20 * SAMPLE_RATE


def average(
    run_folder: str, out: str, best: int | None = None, last: int | None = None, steps: Sequence[int] | None = None
) -> list[int]:
    """Averages the best checkpoints, the last ones or those of `steps` into a new folder. Returns their steps."""
    run = Path(run_folder)
    folder = Outputs(other_inputs=[run_folder]).folder(out)
    saved = saved_steps(run)
    if not saved:
        raise UserError(f"{run} has no checkpoints. Name a run folder.")
    if steps:
        chosen = sorted(set(steps))
    elif last:
        chosen = saved[-last:]
    else:
        scores = layout.newest_scores(run)
        if all(scores.get(step) is None for step in saved):
            raise UserError(f"No checkpoint of {run} has a score, so none is best. Use --last or --steps.")
        chosen = averaging.best_whole_steps(run, scores, best or DEFAULT_BEST)
    if not set(chosen) <= set(saved) or len(chosen) < (best or last or 0):
        raise UserError(f"{run} does not have the checkpoints asked for. Those kept are of steps {saved}.")
    for step in chosen:
        checkpoint = layout.checkpoint_path(run, step)
        fault = layout.damage(checkpoint, layout.MODEL)
        if fault:
            raise UserError(f"{checkpoint} is damaged: {fault}. Leave it out with --steps.")
    newest = layout.checkpoint_path(run, saved[-1])  # it knows where the run's sources are now
    if layout.damage(newest, layout.MODEL):
        newest = layout.checkpoint_path(run, chosen[-1])
    averaging.average(run, chosen, read_metadata(newest / layout.MODEL), folder)
    return chosen


class ExportResult(NamedTuple):
    folder: Path
    difference: float | None  # the largest from the original on test signals, before any rounding to 8 bits
    summary: str
    megabytes: float
    proof: Proof | None  # how its runtime did on speech


def export(
    model: str,
    out: str,
    format: str,
    options: ExportOptions,
    trust_code: bool = False,
    weights_from: Sequence[str] = (),
) -> ExportResult:
    """Writes a model into a new folder for another runtime, with a program that decodes as the model does.

    A format that would lose some of that decoding is refused. The folder is kept only if it passes its checks.
    """
    exporter = exporter_for(format, options)
    target = Outputs(other_inputs=[model, options.check_on]).folder(out)
    name = layout.find_model_and_say_which(model)
    opened, metadata = open_model(name, trust_code, moved=weights_from)
    config = stored_decoding(metadata.decoding, Path(name), options.decoding_changes)
    config = replace(config, spellings=metadata.decoding.get("spellings", {}))  # these need no hotwords
    require_possible(exporter, opened, config)
    if config.method == "attention_beam" and not config.length_penalty:
        logger.info("The export has a length penalty of 1. Without one, the runtime's beam would skip sentences.")
        config = replace(config, length_penalty=1.0)
    if options.language and not is_parakeet(opened):
        raise UserError(
            "--language holds a Parakeet to one script. A model that is told a language takes it in its transcribe.py."
        )
    request = ExportRequest(Transcriber(opened, config, language=options.language), options)
    if config.chunk_ms and not request.transcriber.has_session:
        raise UserError(
            "Only Nemotron and a Conformer with model.streaming=true stream in an export. Pass --chunk-ms none."
        )
    runtime = FORMATS[format].runtime.partition(" and ")[0]
    speech = _test_speech(options.check_on, Path(name)) or own_speech()
    is_installed = find_spec(exporter.runtime_module) is not None
    expected = expected_of(exporter.for_the_check(request), speech) if is_installed else []
    with new_folder(target) as folder, redirect_stdout(sys.stderr):  # libraries print there
        written = _write(exporter, request, metadata, folder)
        opened.to("meta")  # which makes room for the runtime's copy
        gc.collect()
        proof = prove(folder, exporter.check_flags, runtime, expected) if expected else None
        megabytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
    sentences = [f"Exported {megabytes:,.1f} MB to {out}."]
    if written.difference is not None:
        before = ", before they were rounded to 8 bits" if options.int8 else ""
        sentences.append(
            f"On test signals its {exporter.compared} are within {written.difference:.1e} of the original's{before}."
        )
    if proof:
        sentences.append(proof.describe(runtime))
        if len(expected) < len(speech):
            sentences.append(f"{counted(len(speech) - len(expected), 'clip')} left out, where the model only guesses.")
    elif is_installed:
        sentences.append("It was not tried on speech, as the model is sure of no clip at hand. --check-on names some.")
    else:
        sentences.append(f"It was not tried on speech, as {runtime} is not installed.")
    return ExportResult(target, written.difference, " ".join(sentences), megabytes, proof)


def _write(exporter: Exporter, request: ExportRequest, metadata: ModelMetadata, folder: Path) -> Written:
    config = request.transcriber.config
    copy_example(exporter.name, folder)
    write_decoding(exporter.name, request.transcriber, folder)
    if config.lm:
        logger.info("The export holds the language model, from which its text can be read. --lm none leaves it out.")
    written = exporter.write(request, folder)
    clean_configs(folder)
    training = dict(metadata.training)
    is_as_scored = training.get("scores", {}).get("decoding") == describe_decoding(asdict(config))
    if request.options.int8 or not (written.keeps_scores and is_as_scored):
        training.pop("scores", None)
    exported = replace(metadata, training=training, sources=request.model.sources, decoding=asdict(config))
    write_card(folder, exported, exporter.library)
    return written


def _test_speech(data: str | None, model: Path) -> list[np.ndarray]:
    """Returns a few clips on which to check an export: of `data`, or else of the model's own run."""
    if data:
        return _first_clips(data, ReadOptions(use="test"))
    config = model.absolute().parent / CONFIG
    if model.name in (FINAL, layout.MODEL) and config.is_file():
        with suppress(UserError):  # the run's data need not be on this machine
            return _clips_of_a_run(config)
    return []


def _clips_of_a_run(config: Path) -> list[np.ndarray]:
    data = build(DataConfig, read_config(config).get("data"))
    # A stored config is not trusted to run commands or to reach the network.
    data = replace(data, allow_commands=False, allow_remote=False)
    corpora = data.corpora("valid") or data.corpora("train") or data.corpora("unlabelled")
    corpus = next(iter(corpora.values()))
    reading = data.read_options(corpus, "valid")
    if is_url(corpus.path) or is_url(reading.audio_root or ""):
        return []
    project = Path(read_record(config).working_directory or "")
    if reading.audio_root:
        reading = replace(reading, audio_root=str(project / reading.audio_root))
    return _first_clips(str(project / corpus.path), reading)


def _first_clips(path: str, reading: ReadOptions) -> list[np.ndarray]:
    try:
        utterances = islice(read_utterances(path, reading), _TEST_CLIPS)
        clips = [load(utterance.audio)[:_LONGEST_TEST_CLIP] for utterance in utterances]
    except AudioError as error:
        raise UserError(f"Cannot read the speech in {path}: {error}") from error
    return [clip for clip in clips if len(clip) >= SHORTEST_SAMPLES]
