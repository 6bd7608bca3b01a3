"""The commands that run a model on audio: `transcribe` and `evaluate`."""

import json
import logging
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path

from tqdm import tqdm

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.checkpoint.layout import META, find_model
from asr_train.cli.inputs import open_corpus
from asr_train.cli.score_command import score_and_show, write_lines
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus, require_transcripts, warn_of
from asr_train.data.loader import loading
from asr_train.data.manifests.source import no_such_data
from asr_train.data.sampler import Split, evaluation_requests
from asr_train.data.targets import TextEncoder
from asr_train.data.transcripts import paired
from asr_train.decoding.config import DecodingConfig, stored_decoding
from asr_train.decoding.hypothesis import Transcript
from asr_train.decoding.transcribe import Transcriber, plain_forward
from asr_train.engine.config import EngineConfig
from asr_train.engine.launch import relaunch, wants_cpu
from asr_train.engine.memory import keep_freed_memory
from asr_train.engine.ranks import Ranks
from asr_train.models.folder import CARD, ModelCard, read_card, write_card
from asr_train.models.loading import open_model
from asr_train.text.normalise import NAMED, name_of
from asr_train.training.journal import finite

logger = logging.getLogger(__name__)

_SAVED_LM = "lm.arpa"


def transcribe(options: Namespace) -> int:
    """The exit status is 1 if some audio could not be read."""
    _require_paths(options)
    if options.nbest and not options.json:
        raise UserError("--nbest needs --json, since a plain line holds one transcript.")
    transcriber, card = _load(options, word_times=options.json)
    if options.nbest and options.nbest > (1 if transcriber.config.method == "greedy" else transcriber.config.beam):
        raise UserError(f"--nbest {options.nbest} needs a beam at least as wide. Set --method and --beam.")
    transcriber.model.to("cpu" if wants_cpu(EngineConfig(device=options.device)) else "cuda")
    complete = True
    for path in options.data:
        with tempfile.TemporaryDirectory() as scratch:  # the index of a single audio file is not worth keeping
            is_audio = Path(path).suffix.lower() in AUDIO_SUFFIXES
            corpus = open_corpus(path, options, cache=Path(scratch) if is_audio else None)
            found = _transcribe(transcriber, card, corpus, options.batch_seconds, Split())
            sys.stdout.writelines(_json_lines(corpus, found, options.nbest) if options.json else _lines(corpus, found))
        complete &= len(found) == len(corpus)
    return int(not complete)


def evaluate(options: Namespace) -> None:
    _require_paths(options)
    folder = Path(find_model(options.model))
    if options.save_decoding and (not (folder / CARD).exists() or (folder.parent / META).exists()):
        raise UserError(
            "--save-decoding changes a model folder, such as a run's final/; not a checkpoint or hub model."
        )
    relaunch("asr_train.cli", options.arguments, options.processes or 1)
    cpu = wants_cpu(EngineConfig(device=options.device))
    ranks = Ranks(cpu) if options.launched else None
    transcriber, card = _load(options, word_times=False)
    transcriber.model.to(ranks.device if ranks else "cpu" if cpu else "cuda")
    split = Split(ranks.rank, ranks.count) if ranks else Split()
    normaliser = NAMED[options.normaliser] if options.normaliser else card.text
    corpora = [open_corpus(path, options) for path in dict.fromkeys(options.data)]
    for corpus in corpora:
        require_transcripts(corpus)
    lines: list[str] = []
    pairs, started = [], time.perf_counter()
    for corpus in corpora:
        own = _transcribe(transcriber, card, corpus, options.batch_seconds, split)
        found = {row: each for part in (ranks.gather(own) if ranks else [own]) for row, each in part.items()}
        texts = {row: each.text for row, each in found.items()}
        pairs += paired(dict(enumerate(corpus.index)), texts, normaliser, corpus.name)
        lines += _lines(corpus, found)
    speed = sum(corpus.seconds for corpus in corpora) / (time.perf_counter() - started)
    if ranks:
        ranks.close()
    if split.rank == 0:
        more = {"decoding": asdict(transcriber.config), "audio_seconds_per_second": round(speed, 1)}
        score_and_show(pairs, name_of(normaliser), options, **more)
        if options.hypotheses:
            write_lines(options.hypotheses, lines)
        if options.save_decoding:
            _save_decoding(folder, transcriber.config)


def _require_paths(options: Namespace) -> None:
    """Before minutes of decoding, not after."""
    for path in options.data:
        if not Path(path).exists():
            raise no_such_data(path)
    for path in filter(None, (getattr(options, name, None) for name in ("hypotheses", "alignments"))):
        if not Path(path).parent.is_dir():
            raise UserError(f"Cannot write {path}: its folder does not exist. Create it.")


def _load(options: Namespace, word_times: bool) -> tuple[Transcriber, ModelCard]:
    keep_freed_memory()
    name = find_model(options.model)
    model, card = open_model(name, options.trust_code, {"language": options.language} if options.language else {})
    given = {each.name: value for each in fields(DecodingConfig) if (value := getattr(options, each.name)) is not None}
    return Transcriber(model, stored_decoding(card.decoding, Path(name), given), word_times), card


def _save_decoding(folder: Path, config: DecodingConfig) -> None:
    if config.lm:
        if Path(config.lm).resolve() != (folder / _SAVED_LM).resolve():
            shutil.copyfile(config.lm, folder / _SAVED_LM)
        config = replace(config, lm=_SAVED_LM)
    write_card(folder, replace(read_card(folder), decoding=asdict(config)))
    logger.info("These are now the decoding settings of %s.", folder)


def _transcribe(
    transcriber: Transcriber, card: ModelCard, corpus: Corpus, seconds: float, split: Split
) -> dict[int, Transcript]:
    model, index = transcriber.model, corpus.index
    model.check_labels(index.meta["languages"], index.meta["tasks"], training=False)
    unreadable = [
        each for row, each in index.problems() if not (split.rank or index.samples[row]) and "audio" in each.reason
    ]
    transcripts: dict[int, Transcript] = {}
    requests = evaluation_requests(corpus, TextEncoder(card.text, model.tokenizer), model, seconds, split)
    bar = tqdm(total=len(corpus) // split.processes, unit=" clips", disable=bool(split.rank) or None, delay=1)
    with loading(requests) as works, bar:
        for work in works:
            found, problems = transcriber.of_work(work, plain_forward(model))
            transcripts |= found
            unreadable += problems
            bar.update(len(found))
    warn_of(corpus.name, unreadable, "left empty for ")
    return transcripts


def _lines(corpus: Corpus, found: Mapping[int, Transcript]) -> Iterator[str]:
    return (f"{each.id}\t{found[row].text if row in found else ''}\n" for row, each in enumerate(corpus.index))


def _json_lines(corpus: Corpus, found: Mapping[int, Transcript], nbest: int | None) -> Iterator[str]:
    for row, utterance in enumerate(corpus.index):
        entry: dict[str, object] = {"id": utterance.id, "text": None}
        if transcript := found.get(row):
            ranked = [finite({"text": text, "score": score}) for text, score in transcript.nbest]
            entry |= ranked[0] | finite({"confidence": transcript.confidence})
            entry |= {"nbest": ranked[:nbest]} if nbest else {}
            if transcript.words is not None:
                entry["words"] = [finite(word._asdict()) for word in transcript.words]
        yield json.dumps(entry, ensure_ascii=False) + "\n"
