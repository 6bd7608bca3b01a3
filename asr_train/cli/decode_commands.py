"""The commands that run a model on audio: `transcribe` and `evaluate`."""

import json
import logging
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from itertools import chain, groupby
from pathlib import Path

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.checkpoint.layout import META, find_model
from asr_train.cli import live
from asr_train.cli.allocator import keep_freed_memory
from asr_train.cli.inputs import open_corpus
from asr_train.cli.launching import relaunch
from asr_train.cli.score_command import scored_groups, show, write_alignments
from asr_train.cli.subtitle_files import SubtitleWriter
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus, whole_corpus
from asr_train.data.index.cache import index_of_files
from asr_train.engine.config import EngineConfig
from asr_train.engine.launch import processes_to_launch, wants_cpu
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.inference import transcribing
from asr_train.inference.config import DecodingConfig
from asr_train.inference.subtitles import segments_of
from asr_train.inference.transcript import Transcript
from asr_train.models.store.metadata import METADATA, read_metadata, write_metadata
from asr_train.scoring.results import ALIGNMENTS
from asr_train.storage.id_lines import TRANSCRIPTS, id_line
from asr_train.storage.jsonl import finite
from asr_train.storage.outputs import OutputFile, Outputs
from asr_train.text.ngram import ARPA
from asr_train.text.normalise import NAMED

logger = logging.getLogger(__name__)

_SAVED_LM = "lm.arpa"


def transcribe(options: Namespace) -> int:
    """The exit status is 1 if some audio could not be read."""
    if live.STANDARD_INPUT in options.data:
        live.require_only_the_stream(options)
        live.transcribe_live(load_model(options, streams=True), options)
        return 0
    if options.sample_rate:
        raise UserError("--sample-rate is for raw audio on standard input (-). A file says its own.")
    transcribing.require_data(options.data)
    if options.nbest and not options.json:
        raise UserError("--nbest needs --json, since a plain line holds one transcript.")
    with ExitStack() as stack:
        corpora = list(_inputs(options, stack))
        writer = SubtitleWriter(options, corpora) if options.output_format or options.output_dir else None
        model = load_model(options, detailed=options.json or writer is not None)
        if options.nbest and options.nbest > model.transcriber.config.most_hypotheses:
            raise UserError(f"--nbest {options.nbest} needs a beam at least as wide. Set --method and --beam.")
        if writer:
            model.require_word_times("subtitles")
        complete = True
        for corpus in corpora:
            found = transcribing.transcribe(model, corpus, model.batching(options.batch_seconds, options.workers))
            if writer:
                writer.write(corpus, found)
            else:
                lines = _json_lines(corpus, found, options.nbest) if options.json else _lines(corpus, found)
                sys.stdout.writelines(lines)
            complete &= len(found) == len(corpus)
    return int(not complete)


def _inputs(options: Namespace, stack: ExitStack) -> Iterator[Corpus]:
    """Audio files that are named one after another make one corpus, so that they are decoded in batches."""
    for are_audio, group in groupby(options.data, lambda path: _is_audio_file(path, options)):
        paths = list(group)
        if are_audio:
            name = paths[0] if len(paths) == 1 else "the audio files"
            yield whole_corpus(name, stack.enter_context(index_of_files(paths, options.channel)))
        else:
            yield from (open_corpus(path, options, transcripts_beside=False) for path in paths)


def _is_audio_file(path: str, options: Namespace) -> bool:
    return Path(path).suffix.lower() in AUDIO_SUFFIXES and Path(path).is_file() and options.format in (None, "audio")


def evaluate(options: Namespace) -> None:
    transcribing.require_data(options.data)
    folder = Path(find_model(options.model))
    outputs = Outputs(options.data, [options.model, options.lm, options.hotwords])
    hypotheses = None if options.hypotheses is None else outputs.file(options.hypotheses, TRANSCRIPTS)
    alignments = None if options.alignments is None else outputs.file(options.alignments, ALIGNMENTS)
    if options.save_decoding:
        _require_own_folder(folder)
    relaunch(options.arguments, processes_to_launch(options.processes or 1, options.device))
    ranks = Ranks(wants_cpu(EngineConfig(device=options.device))) if options.launched else None
    model = load_model(options, ranks=ranks)
    normaliser = NAMED[options.normaliser] if options.normaliser else model.metadata.text
    corpora = [open_corpus(path, options, use="test") for path in dict.fromkeys(options.data)]
    outputs.require_unread(file for corpus in corpora for file in corpus.index.meta["files"])
    batching = model.batching(options.batch_seconds, options.workers, ranks)
    found = transcribing.evaluate(model, corpora, normaliser, batching, scored_groups(options), ranks)
    if ranks:
        close_process_group()
        if not ranks.is_main:
            return
    if hypotheses:  # before the result is shown, to a reader who may have gone
        hypotheses.write(chain.from_iterable(map(_lines, corpora, found.transcripts)))
    write_alignments(alignments, found.pairs)
    if options.save_decoding:
        _save_decoding(folder, model.transcriber.config)
    show(found.result, options)


def _require_own_folder(folder: Path) -> None:
    if not (folder / METADATA).exists() or (folder.parent / META).exists():
        raise UserError(
            "--save-decoding changes a model folder, such as a run's final/; not a checkpoint or hub model."
        )
    if not os.access(folder, os.W_OK):
        raise UserError(f"--save-decoding cannot write to {folder}, which is read-only. Copy it, and name the copy.")


def load_model(
    options: Namespace, detailed: bool = False, ranks: Ranks | None = None, streams: bool = False
) -> transcribing.OpenModel:
    device = ranks.device if ranks else transcribing.choose_device(options.device)
    if device.type == "cpu":
        keep_freed_memory()
    given = {each.name: value for each in fields(DecodingConfig) if (value := getattr(options, each.name)) is not None}
    choice = transcribing.ModelChoice(
        options.model, options.trust_code, options.language, given, options.precision, options.weights_from, streams
    )
    return transcribing.open_for_decoding(choice, device, detailed)


def _save_decoding(folder: Path, config: DecodingConfig) -> None:
    if config.lm:
        with OutputFile(folder / _SAVED_LM, ARPA).staged() as staged:
            shutil.copyfile(config.lm, staged)
        config = replace(config, lm=_SAVED_LM)
    write_metadata(folder, replace(read_metadata(folder), decoding=asdict(config)))
    logger.info("These are now the decoding settings of %s.", folder)


def _lines(corpus: Corpus, found: Mapping[int, Transcript]) -> Iterator[str]:
    return (id_line(each.id, found[row].text if row in found else "") for row, each in enumerate(corpus.index))


def _json_lines(corpus: Corpus, found: Mapping[int, Transcript], nbest: int | None) -> Iterator[str]:
    for row, utterance in enumerate(corpus.index):
        entry: dict[str, object] = {"id": utterance.id, "text": None}
        transcript = found.get(row)
        if transcript:
            ranked = [finite({"text": text, "score": score}) for text, score in transcript.nbest]
            entry |= ranked[0] | finite({"confidence": transcript.confidence})
            entry |= {"nbest": ranked[:nbest]} if nbest else {}
            if transcript.words is not None:
                entry["words"] = [finite(word._asdict()) for word in transcript.words]
            segments = segments_of(transcript.words, transcript.segments)
            if segments is not None:
                entry["segments"] = [segment._asdict() for segment in segments]
        yield json.dumps(entry, ensure_ascii=False) + "\n"
