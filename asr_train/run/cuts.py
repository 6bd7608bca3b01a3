"""Cuts the training clips that are too long for the model, as `align` does, with the run's starting model."""

import logging
import math
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr_train.audio.reading import AudioError
from asr_train.checkpoint.start import StartingPoint
from asr_train.config.schema import RunConfig
from asr_train.core.batch import Row
from asr_train.core.errors import UserError, counted, duration
from asr_train.core.utterance import HOW_TO_CUT, SAMPLE_RATE, Problem, Reason, Utterance
from asr_train.data.corpus import Corpus, filter_rows, heeded
from asr_train.data.index.derived import IndexWithParts
from asr_train.data.index.wordless import is_wordless
from asr_train.data.loading.evaluation import Batching
from asr_train.data.targets import TextEncoder
from asr_train.inference.aligning import align_recording, cut_utterance, fits_whole, rows_to_cut, times_words
from asr_train.inference.config import DecodingConfig
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.cutting import Cut, Cuts, Limits
from asr_train.longform import Aligner, Purpose
from asr_train.models.contract import Forward, Recogniser
from asr_train.objectives.builder import RunContext
from asr_train.run.starting_model import greedy_decoding, transcriber_for
from asr_train.storage.files import JsonRow, read_json
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import write_json
from asr_train.text.scripts import romanised

logger = logging.getLogger(__name__)

_PURPOSE = Purpose("Cutting the long clips", "alignment", HOW_TO_CUT)
_MOST_LOST = 0.2  # of a clip that the model could also take whole


class _CutClip(NamedTuple):
    cuts: list[Cut]
    lost_seconds: float


def cut_long_clips(
    corpora: list[Corpus], model: Recogniser, start: StartingPoint, config: RunConfig, run: RunContext
) -> list[Corpus]:
    """The corpora with cuts in place of their long clips. What is in no cut counts as skipped.

    A model that cannot align leaves its long clips as they are: it takes them whole, or they are skipped later.
    """
    cutter = _Cutter(model, start, config, run)
    return [cutter.cut(corpus, Path(LABELS, f"cuts-{place}.json")) for place, corpus in enumerate(corpora)]


class _Cutter:
    def __init__(self, model: Recogniser, start: StartingPoint, config: RunConfig, run: RunContext) -> None:
        self.model = model
        self.run = run
        self.text_encoder = TextEncoder.of(config.text, model)
        self.can_align = times_words(model) and bool(model.pretrained or run.loads_weights)
        self.limits = Limits(max_seconds=min(Limits().max_seconds, model.longest_clip / SAMPLE_RATE))
        self.aligner = Aligner(_PURPOSE, start, run.ranks, run.data, run.setup, run.retry_policy)

    def cut(self, corpus: Corpus, file: Path) -> Corpus:
        """`file` is where the run's folder keeps the corpus's cuts."""
        corpus = filter_rows(corpus, self.run.data, self.text_encoder)
        index = corpus.index
        rows = [row for row in rows_to_cut(index, self.text_encoder, self.model) if corpus.chosen[row]]
        if not rows:
            return corpus
        unusable = {row for row, problem in heeded(index.problems(), self.run.data) if problem.unusable}
        rows = [row for row in rows if row not in unusable]
        fits = fits_whole(index, self.text_encoder, self.model)
        clips = {row: self._evenly(corpus, row) for row in rows if is_wordless(index[row].text)}
        spoken = [row for row in rows if row not in clips]
        if spoken and self.can_align:
            for row, clip in self._aligned(corpus, spoken, file).items():
                if not fits[row] or clip.lost_seconds <= _MOST_LOST * _seconds(corpus, row):
                    clips[row] = clip
        whole = [row for row in rows if fits[row] and row not in clips]
        if whole:
            logger.info(
                "%s: the starting model cannot align %s. Each is trained on whole, which takes more memory; %s.",
                corpus.name,
                _described(corpus, whole),
                HOW_TO_CUT,
            )
        return _with_cuts(corpus, dict(sorted(clips.items())))

    def _evenly(self, corpus: Corpus, row: int) -> _CutClip:
        """The cuts of audio without speech, which needs no model."""
        seconds = _seconds(corpus, row)
        edges = np.linspace(0, seconds, 1 + math.ceil(seconds / self.limits.max_seconds)).tolist()
        text = corpus.index[row].text or ""
        return _CutClip([Cut(start, end, text, 1.0) for start, end in pairwise(edges)], 0.0)

    def _aligned(self, corpus: Corpus, rows: list[int], file: Path) -> dict[int, _CutClip]:
        """The rows' cuts. The run keeps them, so that it resumes exactly, and without its starting model."""
        ranks = self.run.ranks
        fingerprint = corpus.index.meta["fingerprint"]
        stored: JsonRow = {"data": fingerprint, "weights": None, "clips": {}}
        if self.run.resumed_from:
            earlier = ranks.on_main(partial(_read, self.run.resumed_from / file, fingerprint))
            stored = earlier or stored
        missing = np.zeros_like(corpus.chosen)
        missing[[row for row in rows if str(row) not in stored["clips"]]] = True
        if missing.any():
            to_align = replace(corpus, chosen=missing)
            self.aligner.recorded_hash = stored["weights"]
            decoding = greedy_decoding([to_align], self.run)
            work = partial(_cut_batches, to_align, decoding, self.limits, self.run.retry_policy)
            results = ranks.from_main(self.aligner.run(to_align, (decoding, self.limits), work))
            stored["weights"] = self.aligner.start.hash
            for row in to_align.rows.tolist():
                unreadable = {"clip": _CutClip([], _seconds(corpus, row))}
                stored["clips"][str(row)] = results.get(row, unreadable)["clip"]
        ranks.on_main(partial(_write, self.run.folder / file, stored))
        clips = {}
        for row in rows:
            cuts, lost_seconds = stored["clips"][str(row)]
            clips[row] = _CutClip([Cut(*cut) for cut in cuts], lost_seconds)
        return clips


def _read(path: Path, fingerprint: dict[str, str]) -> JsonRow | None:
    """The stored cuts, or None if they are absent, damaged or of other data."""
    with suppress(UserError, TypeError, KeyError):
        stored: JsonRow = read_json(path)
        if stored["data"] == fingerprint:
            return stored
    return None


def _write(path: Path, stored: JsonRow) -> None:
    path.parent.mkdir(exist_ok=True)
    write_json(path, stored)


def _cut_batches(
    corpus: Corpus,
    decoding: DecodingConfig,
    limits: Limits,
    retry_policy: RetryPolicy,
    model: Recogniser,
    forward: Forward,
    batching: Batching,
    needed: np.ndarray,
) -> Generator[dict[int, JsonRow], None, None]:
    transcriber = transcriber_for(corpus, model, decoding, word_times=True)
    with closing(transcribe_corpus(corpus, transcriber, forward, batching, needed)) as batches:
        for batch in batches:
            results = {}
            for place, transcript in batch.transcripts.items():
                row = Row(corpus.index[place], int(corpus.index.samples[place]))
                with suppress(AudioError):  # it counts as lost
                    cuts = retry_policy.until_available(partial(align_recording, row, transcript, limits))
                    results[place] = {"clip": _CutClip(cuts.kept, _lost_seconds(row, cuts))}
            yield results


def _lost_seconds(row: Row, cuts: Cuts) -> float:
    """The seconds of speech that are in no cut. Where the model heard none, the text that is left over tells."""
    seconds = row.samples / SAMPLE_RATE
    if not cuts.kept:
        return seconds
    by_time = sum(max(stretch.end - stretch.start, 0) for stretch in cuts.left_out)
    lost_letters = sum(len(romanised(stretch.text)) for stretch in cuts.left_out)
    by_text = seconds * lost_letters / len(romanised(row.utterance.text or ""))
    return round(max(by_time, by_text), 3)


def _with_cuts(corpus: Corpus, clips: dict[int, _CutClip]) -> Corpus:
    index = corpus.index
    parts: list[tuple[int, Utterance]] = []
    skipped = list(corpus.skipped)
    for row, (cuts, lost_seconds) in clips.items():
        whole = index[row]
        parts += [(row, cut_utterance(whole, number, cut)) for number, cut in enumerate(cuts, 1)]
        if lost_seconds:
            reason = Reason.PARTLY_ALIGNED if cuts else Reason.NOT_ALIGNED
            detail = f"{lost_seconds:.1f} of {_seconds(corpus, row):.1f} s; {HOW_TO_CUT}"
            skipped.append(Problem(whole.id, reason, detail, seconds=lost_seconds))
    chosen = np.concatenate([corpus.chosen, np.ones(len(parts), bool)])
    chosen[list(clips)] = False
    if parts:
        index = IndexWithParts(index, parts)
        seconds = int(index.samples[len(corpus.index) :].sum()) / SAMPLE_RATE
        made = f"{counted(len(parts), 'cut')} of {duration(seconds)}"
        logger.info("%s: %s gave %s.", corpus.name, _described(corpus, list(clips)), made)
    return replace(corpus, index=index, chosen=chosen, skipped=skipped)


def _seconds(corpus: Corpus, row: int) -> float:
    return int(corpus.index.samples[row]) / SAMPLE_RATE


def _described(corpus: Corpus, rows: list[int]) -> str:
    seconds = sum(_seconds(corpus, row) for row in rows)
    return f"{counted(len(rows), 'long clip')} of {duration(seconds)}"
