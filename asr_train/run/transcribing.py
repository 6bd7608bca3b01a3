"""Opens a model for decoding, and transcribes and scores corpora with it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from asr_train.checkpoint.layout import find_model
from asr_train.core.terminal import shows_progress
from asr_train.data.corpus import Corpus, require_transcripts, warn_of
from asr_train.data.evaluation import Batching
from asr_train.data.requests import Topology
from asr_train.data.transcripts import paired
from asr_train.decoding.config import stored_decoding
from asr_train.decoding.corpus import transcribe_corpus
from asr_train.decoding.transcriber import Transcriber, Transcript, plain_forward
from asr_train.engine.ranks import Ranks
from asr_train.models.folder import ModelMetadata
from asr_train.models.loading import open_model
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import Normaliser, name_of


@dataclass(frozen=True)
class ModelChoice:
    name: str  # a model folder, a checkpoint, a run folder or a Hugging Face name
    trust_code: bool = False
    language: str | None = None
    decoding: Mapping[str, Any] = field(default_factory=dict)  # replaces stored decoding settings


class Evaluation(NamedTuple):
    transcripts: list[dict[int, Transcript]]  # for each corpus, by row of its index
    pairs: list[Pair]
    result: results.Result


def open_transcriber(
    choice: ModelChoice, device: torch.device | str, detailed: bool = False
) -> tuple[Transcriber, ModelMetadata]:
    """A `detailed` one also gives confidences and word times."""
    name = find_model(choice.name)
    with torch.random.fork_rng(devices=()):  # a model draws initial weights before the stored ones replace them
        model, metadata = open_model(name, choice.trust_code, {"language": choice.language} if choice.language else {})
    decoding = stored_decoding(metadata.decoding, Path(name), choice.decoding)
    return Transcriber(model.to(device), decoding, confidence=detailed, word_times=detailed), metadata


def transcribe(transcriber: Transcriber, corpus: Corpus, batching: Batching) -> dict[int, Transcript]:
    """This rank's transcripts, by row of the index. Clips that cannot be read are left out, and warned of."""
    index, topology = corpus.index, batching.topology
    without_audio = (each for row, each in index.problems() if each.reason.leaves_no_audio and not index.samples[row])
    unreadable = [] if topology.rank else list(without_audio)
    transcripts: dict[int, Transcript] = {}
    hidden = bool(topology.rank) or not shows_progress()
    with tqdm(total=len(corpus) // topology.processes, unit=" utterances", disable=hidden, delay=1) as bar:
        for batch in transcribe_corpus(corpus, transcriber, plain_forward(transcriber.model), batching):
            transcripts |= batch.transcripts
            unreadable += batch.unreadable
            bar.update(len(batch.transcripts))
    warn_of(corpus.name, unreadable, "left empty for ")
    return transcripts


def evaluate(
    transcriber: Transcriber,
    corpora: Sequence[Corpus],
    normaliser: Normaliser,
    batch_seconds: float,
    groups: Sequence[str] = ("corpus", "speaker"),
    ranks: Ranks | None = None,
) -> Evaluation:
    """The result has rates for each member of `groups` too. With `ranks`, all of them must call it."""
    for corpus in corpora:
        require_transcripts(corpus)
    batching = Batching(batch_seconds, Topology(ranks.rank, ranks.count) if ranks else Topology())
    transcripts, pairs, started = [], [], time.perf_counter()
    for corpus in corpora:
        own = transcribe(transcriber, corpus, batching)
        transcripts.append(
            {row: each for part in (ranks.gather(own) if ranks else [own]) for row, each in part.items()}
        )
        texts = {row: each.text for row, each in transcripts[-1].items()}
        pairs += paired(dict(enumerate(corpus.index)), texts, normaliser, corpus.name)
    speed = sum(corpus.seconds for corpus in corpora) / (time.perf_counter() - started)
    how = {"decoding": asdict(transcriber.config), "audio_seconds_per_second": round(speed, 1)}
    return Evaluation(transcripts, pairs, results.score(pairs, name_of(normaliser), groups) | how)
