"""Opens a model for decoding, and transcribes and scores corpora with it."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from asr_train.checkpoint.layout import find_model_and_say_which
from asr_train.core.errors import UserError
from asr_train.core.terminal import shows_progress
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus, require_transcripts, warn_of
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.data.formats.patterns import data_files
from asr_train.data.formats.transcripts import paired
from asr_train.data.loading.evaluation import Batching
from asr_train.data.loading.parallel import loader_workers
from asr_train.data.sampling.requests import Topology
from asr_train.engine.frozen import for_inference
from asr_train.engine.machine import require_working_gpu, unusable_gpu
from asr_train.engine.precision import named_precision
from asr_train.engine.ranks import Ranks
from asr_train.inference.config import USUAL_CHUNK_MS, stored_decoding
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.methods import biased_method
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.sources import forget_branches
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.text.normalise import Normaliser, name_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    name: str  # a model folder, a checkpoint, a run folder or a Hugging Face name
    trust_code: bool = False
    language: str | None = None
    decoding: Mapping[str, Any] = field(default_factory=dict)  # replaces stored decoding settings
    precision: str = "fp32"
    weights_from: Sequence[str] = ()  # where the sources of its frozen weights are now
    streams: bool = False  # whether the audio will come as a stream


class Evaluation(NamedTuple):
    transcripts: list[dict[int, Transcript]]  # for each corpus, by row of its index
    pairs: list[Pair]
    result: results.Result


class OpenModel(NamedTuple):
    transcriber: Transcriber
    forward: Forward
    metadata: ModelMetadata
    device: torch.device

    def require_word_times(self, purpose: str) -> None:
        if not self.transcriber.timing_head:
            raise UserError(
                f"This model gives no times, which are needed for {purpose}. Use Whisper, CTC or a transducer."
            )

    def batching(self, seconds: float, workers: int | None, ranks: Ranks | None = None) -> Batching:
        on_gpu = self.device.type == "cuda"
        topology = Topology(ranks.rank, ranks.count) if ranks else Topology()
        return Batching(seconds, topology, loader_workers(on_gpu) if workers is None else workers, on_gpu)


def require_data(paths: Sequence[str]) -> None:
    """Before minutes of decoding, not after."""
    for path in paths:
        data_files(path)


def choose_device(name: str | torch.device) -> torch.device:
    """`auto`, or any name that torch knows, such as `cuda:1`."""
    has_gpu = torch.cuda.is_available()
    obstacle = unusable_gpu()
    if name == "auto" and obstacle:
        logger.warning("%s. The CPU is used.", obstacle)
    try:
        device = torch.device(("cuda" if has_gpu else "cpu") if name == "auto" else name)
    except RuntimeError as error:
        raise UserError(f"There is no device '{name}'. Choose auto, cpu or cuda.") from error
    if device.type == "cuda":
        if not has_gpu:
            raise UserError(f"device is '{name}', but torch finds no GPU. {obstacle or 'Choose auto or cpu'}.")
        require_working_gpu(device)
    return device


def open_for_decoding(choice: ModelChoice, device: torch.device, detailed: bool = False) -> OpenModel:
    """A `detailed` one also gives confidences and word times."""
    forget_branches()
    name = find_model_and_say_which(choice.name)
    precision = named_precision(choice.precision, device)
    given = dict(choice.decoding)
    if choice.streams and given.get("chunk_ms") == "none":
        raise UserError("A stream is decoded in chunks. Give their size, such as 320, or leave that option out.")
    path = given.get("hotwords")
    if isinstance(path, str) and path != "none":
        given["hotwords"] = read_hotwords(path)
    elif isinstance(path, tuple | set):
        given["hotwords"] = sorted(path)
    elif path is None:
        given.pop("hotwords", None)
    # A model draws initial weights before the stored ones replace them.
    with torch.random.fork_rng(devices=()), deferring():
        changes = {"language": choice.language} if choice.language else {}
        model, metadata = open_model(name, choice.trust_code, changes, moved=choice.weights_from)
    decoding = stored_decoding(metadata.decoding, Path(name), _implied(model, metadata, given, choice.streams) | given)
    transcriber = Transcriber(model, decoding, confidence=detailed, word_times=detailed)
    return OpenModel(transcriber, for_inference(model, precision, device), metadata, device)


def _implied(model: Recogniser, metadata: ModelMetadata, given: Mapping[str, Any], streams: bool) -> dict[str, Any]:
    """The decoding settings that follow from the others."""
    implied: dict[str, Any] = {"chunk_ms": metadata.decoding.get("chunk_ms") or USUAL_CHUNK_MS} if streams else {}
    is_greedy = "method" not in given and metadata.decoding.get("method", "greedy") == "greedy"
    method = biased_method(next(iter(model.named_heads()), ""))
    if method and is_greedy and given.get("hotwords") not in (None, [], "none"):
        logger.info("Hotwords need a beam search, so the method is %s.", method)
        implied["method"] = method
    return implied


def transcribe(model: OpenModel, corpus: Corpus, batching: Batching) -> dict[int, Transcript]:
    """This rank's transcripts, by row of the index. Clips that cannot be read are left out, and warned of."""
    index = corpus.index
    topology = batching.topology
    without_audio = (each for row, each in index.problems() if each.reason.leaves_no_audio and not index.samples[row])
    unreadable = [] if topology.rank else list(without_audio)
    transcripts: dict[int, Transcript] = {}
    hidden = bool(topology.rank) or not shows_progress()
    total = corpus.seconds / topology.processes
    shown = "{l_bar}{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
    with tqdm(total=total, bar_format=shown, disable=hidden or not total, delay=1) as bar:

        def advance(samples: int) -> None:
            bar.update(min(samples / SAMPLE_RATE, total - bar.n))

        for batch in transcribe_corpus(corpus, model.transcriber, model.forward, batching, advance=advance):
            transcripts |= batch.transcripts
            unreadable += batch.unreadable
    warn_of(corpus.name, unreadable, "left empty for ")
    return transcripts


def evaluate(
    model: OpenModel,
    corpora: Sequence[Corpus],
    normaliser: Normaliser,
    batching: Batching,
    groups: Sequence[str] = ("corpus", "speaker"),
    ranks: Ranks | None = None,
) -> Evaluation:
    """The result has rates for each member of `groups` too. With `ranks`, all of them must call it."""
    for corpus in corpora:
        require_transcripts(corpus)
    normaliser = normaliser.assuming(model.metadata.text.language).assuming(model.transcriber.model.default_language)
    transcripts = []
    pairs = []
    started = time.perf_counter()
    for corpus in corpora:
        own = transcribe(model, corpus, batching)
        transcripts.append(
            {row: each for part in (ranks.gather(own) if ranks else [own]) for row, each in part.items()}
        )
        texts = {row: each.text for row, each in transcripts[-1].items()}
        pairs += paired(dict(enumerate(corpus.index)), texts, normaliser, corpus.name)
    speed = sum(corpus.seconds for corpus in corpora) / (time.perf_counter() - started)
    how = {"decoding": asdict(model.transcriber.config), "audio_seconds_per_second": round(speed, 1)}
    hotwords = model.transcriber.config.hotwords
    if hotwords:
        how["hotwords"] = score_hotwords(pairs, hotwords, normaliser)
    return Evaluation(transcripts, pairs, results.score(pairs, name_of(normaliser), groups) | how)
