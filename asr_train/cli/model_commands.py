"""The commands that run a model: `transcribe` and `evaluate`."""

import json
import logging
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.checkpoint.layout import find_model
from asr_train.cli.inputs import open_corpus
from asr_train.core.errors import UserError
from asr_train.data.corpus import Corpus, require_transcripts, warn_of
from asr_train.data.loader import loading
from asr_train.data.manifests.source import no_such_data
from asr_train.data.sampler import Split, evaluation_requests
from asr_train.data.targets import TextEncoder
from asr_train.decoding import transcribe as decoding
from asr_train.engine.config import EngineConfig
from asr_train.engine.launch import wants_cpu
from asr_train.models.contract import Recogniser
from asr_train.models.loading import open_model
from asr_train.text.normalise import Normaliser

logger = logging.getLogger(__name__)


def transcribe(options: Namespace) -> int:
    """The exit status is 1 if some audio could not be read."""
    model, encoder = _load(options)
    complete = True
    for path in options.data:
        if not Path(path).exists():
            raise no_such_data(path)
    for path in options.data:
        with tempfile.TemporaryDirectory() as scratch:  # the index of a single audio file is not worth keeping
            corpus = open_corpus(
                path, options, cache=Path(scratch) if Path(path).suffix.lower() in AUDIO_SUFFIXES else None
            )
            transcripts = _transcribe(model, encoder, corpus, options.batch_seconds)
            print(*_lines(corpus, transcripts), sep="", end="", flush=True)
        complete &= len(transcripts) == len(corpus)
    return int(not complete)


def evaluate(options: Namespace) -> None:
    if options.hypotheses and not Path(options.hypotheses).parent.is_dir():
        raise UserError(f"--hypotheses: there is no folder {Path(options.hypotheses).parent}. Create it.")
    model, encoder = _load(options)
    corpus = open_corpus(options.data, options)
    require_transcripts(corpus)
    transcripts = _transcribe(model, encoder, corpus, options.batch_seconds)
    if options.hypotheses:
        Path(options.hypotheses).write_text("".join(_lines(corpus, transcripts)), encoding="utf-8")
    result = decoding.score_corpus(corpus, transcripts, encoder.normaliser)
    if options.json:
        print(json.dumps(result))
    elif result["wer"] is None:
        print("The references are empty, so there is no error rate: {insertions} words inserted".format(**result))
    else:
        print(
            "WER {wer:.2f}% ({errors} errors in {words} words: {substitutions} substituted, {deletions} deleted, "
            "{insertions} inserted), CER {cer:.2f}%, {utterances} utterances".format(**result)
        )


def _load(options: Namespace) -> tuple[Recogniser, TextEncoder]:
    language = {"language": options.language} if options.language else {}
    model, card = open_model(find_model(options.model), options.trust_code, language)
    if options.normalise:
        card = replace(card, text=Normaliser("NFKC", "lower", remove_punctuation=True))
    decoding.require_decodable(model)
    model.to("cpu" if wants_cpu(EngineConfig(device=options.device)) else "cuda")
    return model, TextEncoder(card.text, model.tokenizer)


@torch.no_grad()
def _transcribe(model: Recogniser, encoder: TextEncoder, corpus: Corpus, batch_seconds: float) -> dict[int, str]:
    model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=False)
    device = next(model.parameters()).device
    unreadable = [
        each for row, each in corpus.index.problems() if not corpus.index.samples[row] and "audio" in each.reason
    ]
    transcripts: dict[int, str] = {}
    requests = evaluation_requests(corpus, encoder, model, batch_seconds, Split())
    with loading(requests) as works, tqdm(total=len(corpus), unit=" clips", disable=None, delay=1) as bar:
        for work in works:
            unreadable += work.skipped
            transcripts |= decoding.transcribe(model, work.batches[0].to(device))
            bar.update(len(transcripts) - bar.n)
    warn_of(corpus.name, unreadable, "left empty for ")
    return transcripts


def _lines(corpus: Corpus, transcripts: Mapping[int, str]) -> Iterator[str]:
    return (f"{utterance.id}\t{transcripts.get(row, '')}\n" for row, utterance in enumerate(corpus.index))
