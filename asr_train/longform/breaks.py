"""Aligns long utterances with the run's starting model, so that each is taught as several timed segments."""

import logging
import zipfile
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr_train.audio.levels import part_of
from asr_train.checkpoint.start import StartingPoint
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import counted
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.loading.evaluation import Batching, corpus_batches
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import TextEncoder
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.longform.aligner import Aligner, Purpose
from asr_train.longform.pauses import quiet_spans, segment_breaks
from asr_train.longform.sampler import BREAK, WindowSampler
from asr_train.models.contract import Forward, Recogniser
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.search.word_times import word_ends
from asr_train.storage.files import JsonRow
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file

logger = logging.getLogger(__name__)

_PURPOSE = Purpose("model.split_seconds", "word alignment", "Set model.split_seconds=null")


class BreakSettings(NamedTuple):
    """What `find_breaks` needs to know of a run."""

    data: DataConfig
    max_steps: int | None
    setup: EngineSetup
    retry_policy: RetryPolicy
    folder: Path  # the run's own
    resumed_from: Path | None = None  # the folder of the run whose checkpoint it resumes


class _Alignment(NamedTuple):
    """The breaks of one corpus. The run keeps them, so that it resumes without its starting model."""

    breaks: np.ndarray  # of BREAK
    timed: np.ndarray  # [rows of the index]: a mask of those that were aligned
    weights: np.ndarray  # the hash of the weights that aligned them

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with new_file(path) as staged, staged.open("wb") as file:
            np.savez(file, **self._asdict())

    @staticmethod
    def read(path: Path) -> "_Alignment | None":
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
            return _Alignment(stored["breaks"], stored["timed"], stored["weights"])
        return None


def find_breaks(sampler: Sampler, start: StartingPoint, ranks: Ranks, settings: BreakSettings) -> None:
    """Finds where long utterances are split, and stores that in the sampler. A sampler of clips needs nothing."""
    if not isinstance(sampler, WindowSampler):
        return
    aligner = Aligner(_PURPOSE, start, ranks, settings.data, settings.setup, settings.retry_policy)
    for number, needed in enumerate(sampler.split_within(settings.max_steps)):
        if not needed.any():
            continue
        corpus = replace(sampler.corpora[number], chosen=sampler.to_split[number])
        name = Path(LABELS, f"breaks-{number}.npz")
        alignment = None
        if settings.resumed_from:
            alignment = ranks.on_main(partial(_Alignment.read, settings.resumed_from / name))
        if alignment and len(alignment.timed) != len(needed):  # the data are now read as other rows
            alignment = None
        if alignment is None or not alignment.timed[needed].all():  # a higher train.max_steps needs more rows
            if alignment:
                aligner.recorded_hash = str(alignment.weights)
            alignment = _align(aligner, corpus, needed, sampler.text_encoder, ranks)
        ranks.on_main(partial(alignment.save, settings.folder / name))
        sampler.breaks[number] = alignment.breaks
        _log(corpus, alignment)


def _log(corpus: Corpus, alignment: _Alignment) -> None:
    split = len(np.unique(alignment.breaks["row"]))
    logger.info(
        "%s: for timestamps, %s of %s are split into %s (model.split_seconds).",
        corpus.name,
        f"{split:,}",
        counted(int(alignment.timed.sum()), "long utterance"),
        counted(split + len(alignment.breaks), "segment"),
    )


def _align(aligner: Aligner, corpus: Corpus, needed: np.ndarray, text_encoder: TextEncoder, ranks: Ranks) -> _Alignment:
    work = partial(_batches, corpus, text_encoder)
    breaks = []
    for row, result in aligner.run(replace(corpus, chosen=needed), text_encoder.key, work).items():
        breaks += [(row, token, end, start) for token, end, start in result["breaks"]]
    return _Alignment(ranks.from_main(np.array(breaks, BREAK)), needed, np.array(aligner.start.hash))


def _batches(
    corpus: Corpus,
    text_encoder: TextEncoder,
    model: Recogniser,
    forward: Forward,
    batching: Batching,
    needed: np.ndarray,
) -> Generator[dict[int, JsonRow], None, None]:
    for loaded in corpus_batches(corpus, model, batching, needed=needed):
        results = {}
        batch = loaded.batch
        if batch:
            texts = [text_encoder.encode_following(row.utterance.text, row.utterance.language) for row in batch.rows]
            times = forward(partial(_word_times, texts), batch)
            for row, samples, tokens, words in zip(batch.rows, batch.waveforms.numpy(), texts, times, strict=True):
                results[row.place] = {"breaks": _breaks(row, samples, word_ends(tokens, model.tokenizer), words)}
        yield results


def _breaks(row: Row, samples: np.ndarray, ends: list[int], words: list[Word]) -> list[list[float]]:
    """An utterance's breaks. `ends` has the token at which each of its words ends."""
    if (row.utterance.task or "").lower() == "translate":  # its words are not in the order of the speech
        return []
    quiet = quiet_spans(partial(part_of, samples), row.samples)
    breaks = segment_breaks(words, quiet, row.samples / SAMPLE_RATE)
    return [[ends[count - 1], round(end, 3), round(start, 3)] for count, end, start in breaks]


def _word_times(texts: list[list[int]], model: Recogniser, batch: Batch) -> list[list[Word]]:
    (head,) = model.named_heads().values()
    references = [Hypothesis(tokens, 0.0, 0.0) for tokens in texts]
    return head.word_times(model.encode_batch(batch), batch, references, model.tokenizer)
