"""Has a run's starting model time the words of its long utterances, so that they are taught as several segments."""

import logging
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from asr_train.audio.segmentation import part_of
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.files import cache_folder
from asr_train.core.jsonl import JsonRow
from asr_train.core.run_files import LABELS
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.core.writing import new_file
from asr_train.curation.pauses import quiet_spans
from asr_train.curation.segmenting import segment_breaks
from asr_train.data.breaks import BREAK
from asr_train.data.corpus import Corpus
from asr_train.data.evaluation import Batching, corpus_batches
from asr_train.data.window_sampler import WindowSampler
from asr_train.engine.frozen import for_inference
from asr_train.engine.precision import DTYPES
from asr_train.engine.ranks import Ranks
from asr_train.engine.row_pass import RowPass
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.weights import weight_values, weights_hash
from asr_train.run.config import RunConfig
from asr_train.run.prepare import Prepared
from asr_train.run.prepare_model import as_started
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.search.word_times import word_ends


def find_breaks(config: RunConfig, run: Prepared, precision: str, resuming: bool, ranks: Ranks) -> None:
    """Gives them to the sampler. The run keeps a copy, so that it resumes without its starting model."""
    sampler = run.sampler
    if not isinstance(sampler, WindowSampler):
        return
    row_pass = RowPass(ranks, config.data.workers(ranks.device.type == "cuda"), run.patience)
    timer: _Timer | None = None
    for number, needed in enumerate(sampler.split_within(config.train.max_steps)):
        corpus = replace(sampler.corpora[number], chosen=sampler.to_split[number])
        key = derive_seed(corpus.index.meta["fingerprint"], sampler.text_encoder.key)
        copy = Path(config.output_dir) / LABELS / f"breaks-{derive_seed(key, number):016x}.npz"
        breaks = ranks.from_main(_kept(copy, needed) if resuming and ranks.is_main else None)
        if breaks is None and needed.any():
            timer = timer or _Timer(config, run, precision, ranks)
            store = cache_folder(config.data.cache_dir) / f"breaks-{derive_seed(key, timer.key):016x}-{precision}.jsonl"
            found = row_pass.run(
                replace(corpus, chosen=needed), "timings of long utterances", [store], partial(timer.batches, corpus)
            )
            rows = [(row, *each) for row in sorted(found) if needed[row] for each in found[row]["breaks"]]
            breaks = ranks.from_main(np.array(rows, BREAK))
            ranks.on_main(partial(_keep, copy, breaks, needed))
        if breaks is not None:
            sampler.breaks[number] = breaks


def _keep(copy: Path, breaks: np.ndarray, timed: np.ndarray) -> None:
    copy.parent.mkdir(exist_ok=True)
    with new_file(copy) as staged, staged.open("wb") as file:
        np.savez(file, breaks=breaks, timed=timed)


def _kept(copy: Path, needed: np.ndarray) -> np.ndarray | None:
    """None if it is lost or damaged, or if the run now goes on to other rows."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(copy) as stored:
        return np.asarray(stored["breaks"]) if stored["timed"][needed].all() else None
    return None


class _Timer:
    """A frozen copy of the model as it was before the first step."""

    def __init__(self, config: RunConfig, run: Prepared, precision: str, ranks: Ranks) -> None:
        try:
            with deferring(), torch.random.fork_rng(devices=()), _saying_nothing_twice():
                self.model = as_started(config, run.model, run.metadata, lambda model, _: model)
        except UserError as error:
            raise UserError(f"model.split_seconds needs the model that the run began with: {error}") from error
        self.text_encoder = run.sampler.text_encoder
        self.key = derive_seed(weights_hash(weight_values(self.model)), self.model.default_language)
        self.forward: Forward = for_inference(self.model, DTYPES[precision], ranks.device)

    def batches(
        self, corpus: Corpus, batching: Batching, needed: np.ndarray
    ) -> Generator[dict[int, JsonRow], None, None]:
        for loaded in corpus_batches(corpus, self.model, batching, needed=needed):
            batch = loaded.batch
            if batch is None:
                yield {}
                continue
            texts = [
                self.text_encoder.encode_following(row.utterance.text, row.utterance.language) for row in batch.rows
            ]
            times = self.forward(partial(_word_times, texts), batch)
            found = zip(batch.rows, batch.waveforms.numpy(), texts, times, strict=True)
            yield {row.place: {"breaks": self._breaks(row, audio, text, words)} for row, audio, text, words in found}

    def _breaks(self, row: Row, samples: np.ndarray, tokens: list[int], words: list[Word]) -> list[list[float]]:
        if row.utterance.task == "translate":  # its words are not in the order of the speech
            return []
        quiet, ends = quiet_spans(partial(part_of, samples), row.samples), word_ends(tokens, self.model.tokenizer)
        breaks = segment_breaks(words, quiet, row.samples / SAMPLE_RATE)
        return [[ends[count - 1], round(end, 3), round(start, 3)] for count, end, start in breaks]


def _word_times(texts: list[list[int]], model: Recogniser, batch: Batch) -> list[list[Word]]:
    (head,) = model.named_heads().values()
    said = [Hypothesis(tokens, 0.0, 0.0) for tokens in texts]
    return head.word_times(model.encode_for_heads(batch), batch, said, model.tokenizer)


@contextmanager
def _saying_nothing_twice() -> Iterator[None]:
    """What building the model logs was logged for the run's own copy."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
