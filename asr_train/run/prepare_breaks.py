"""Has a run's starting model time the words of its long utterances, so that they are taught as several segments."""

import logging
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.segmentation import part_of
from asr_train.config.schema import RunConfig
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError, counted
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.breaks import BREAK
from asr_train.data.corpus import Corpus
from asr_train.data.loading.evaluation import Batching, corpus_batches
from asr_train.engine.frozen import for_inference
from asr_train.engine.memory import is_out_of_memory
from asr_train.engine.precision import DTYPES
from asr_train.engine.ranks import Ranks
from asr_train.engine.row_pass import RowPass
from asr_train.longform.pauses import quiet_spans
from asr_train.longform.sampler import WindowSampler
from asr_train.longform.segmenting import segment_breaks
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.store.weights import weight_values, weights_hash
from asr_train.run.prepare import Prepared
from asr_train.run.prepare_model import as_started
from asr_train.search.hypothesis import Hypothesis, Word
from asr_train.search.word_times import word_ends
from asr_train.storage.files import cache_folder
from asr_train.storage.jsonl import JsonRow
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file

logger = logging.getLogger(__name__)


class _Found(NamedTuple):
    """Of one corpus. The run keeps it, so that it resumes without its starting model."""

    breaks: np.ndarray
    timed: np.ndarray  # [rows of the index]: a mask
    weights: np.ndarray  # the hash of those that timed them

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with new_file(path) as staged, staged.open("wb") as file:
            np.savez(file, **self._asdict())

    @staticmethod
    def read(path: Path) -> "_Found | None":
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
            return _Found(*(stored[name] for name in _Found._fields))
        return None


def find_breaks(config: RunConfig, run: Prepared, precision: str, checkpoint: Path | None, ranks: Ranks) -> None:
    """Gives them to the sampler."""
    sampler = run.sampler
    if not isinstance(sampler, WindowSampler):
        return
    timer: _Timer | None = None
    for number, needed in enumerate(sampler.split_within(config.train.max_steps)):
        if not needed.any():
            continue
        corpus = replace(sampler.corpora[number], chosen=sampler.to_split[number])
        name = Path(LABELS, f"breaks-{number}.npz")
        found = ranks.on_main(partial(_Found.read, checkpoint.absolute().parent.parent / name)) if checkpoint else None
        if found is None or not found.timed[needed].all():  # a higher train.max_steps needs more rows
            timer = timer or _Timer(config, run, precision, ranks, found and str(found.weights))
            found = timer.find(corpus, needed)
        ranks.on_main(partial(found.save, config.output_dir / name))
        sampler.breaks[number] = found.breaks
        split = len(np.unique(found.breaks["row"]))
        logger.info(
            "%s: for timestamps, %s of %s are split into %s (model.split_seconds).",
            *(
                corpus.name,
                f"{split:,}",
                counted(int(found.timed.sum()), "long utterance"),
                counted(split + len(found.breaks), "segment"),
            ),
        )


class _Timer:
    """A frozen copy of the model as it was before the first step."""

    def __init__(self, config: RunConfig, run: Prepared, precision: str, ranks: Ranks, weights: str | None) -> None:
        """`weights` is their hash, if the run has timed other rows before."""

        def checked(model: Recogniser, place: str) -> tuple[Recogniser, str]:
            own = weights_hash(weight_values(model))
            if weights not in (None, own):
                raise UserError(f"the weights in {place} have changed since. Put them back.")
            return model, own

        try:
            with deferring(), torch.random.fork_rng(devices=()), _saying_nothing_twice():
                self.model, self.weights = as_started(
                    replace(config, model=run.model.config), run.model, run.metadata, checked
                )
        except UserError as error:
            raise UserError(f"model.split_seconds needs the model that the run began with: {error}") from error
        self.text_encoder = run.sampler.text_encoder
        self.precision = precision
        self.cache = cache_folder(config.data.cache_dir)
        self.row_pass = RowPass(ranks, config.data.workers(ranks.device.type == "cuda"), run.retry_policy)
        with _explaining_memory():
            self.forward: Forward = for_inference(self.model, DTYPES[precision], ranks.device)

    def find(self, corpus: Corpus, needed: np.ndarray) -> _Found:
        key = derive_seed(corpus.index.meta["fingerprint"], self.text_encoder.key, self.weights, self.model.config)
        store = self.cache / f"breaks-{key:016x}-{self.precision}.jsonl"
        with _explaining_memory():
            made = self.row_pass.run(
                replace(corpus, chosen=needed), "word alignment", [store], partial(self._batches, corpus)
            )
        breaks = [(row, *each) for row in sorted(made) if needed[row] for each in made[row]["breaks"]]
        return _Found(self.row_pass.ranks.from_main(np.array(breaks, BREAK)), needed, np.array(self.weights))

    def _batches(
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
        if (row.utterance.task or "").lower() == "translate":  # its words are not in the order of the speech
            return []
        quiet = quiet_spans(partial(part_of, samples), row.samples)
        ends = word_ends(tokens, self.model.tokenizer)
        breaks = segment_breaks(words, quiet, row.samples / SAMPLE_RATE)
        return [[ends[count - 1], round(end, 3), round(start, 3)] for count, end, start in breaks]


def _word_times(texts: list[list[int]], model: Recogniser, batch: Batch) -> list[list[Word]]:
    (head,) = model.named_heads().values()
    said = [Hypothesis(tokens, 0.0, 0.0) for tokens in texts]
    return head.word_times(model.encode_for_heads(batch), batch, said, model.tokenizer)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory while a whole copy of the model timed the long utterances. Set model.split_seconds=null."
        ) from error


@contextmanager
def _saying_nothing_twice() -> Iterator[None]:
    """What building the model logs was logged for the run's own copy."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
