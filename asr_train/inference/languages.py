"""Detects languages for decoding: in a sample of a corpus, in each stretch of a recording, and in a batch's rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch

from asr_train.audio.levels import audible
from asr_train.audio.reading import AudioError
from asr_train.audio.speech import has_speech, speech_spans
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import DEFAULT_BATCH_SECONDS, SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.data.loading.evaluation import LongClip
from asr_train.data.loading.loader import read_part
from asr_train.data.sampling.partition import batches_by_cost
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.detection import Scores, bonus_from, bonus_within, likeliest, likeliest_sequence
from asr_train.models.language import AUTO
from asr_train.models.outputs import Encoded
from asr_train.storage.retries import RetryPolicy

_SAMPLE_CLIPS = 32
_FEWEST_CLIPS = 3  # that can say something about each other
_SAMPLE_POOL = 512  # rows among which the sample's are looked for
_PAUSE_SECONDS = 0.7  # the shortest at which the language may change
_EXCERPT = 12 * SAMPLE_RATE  # of a stretch or a clip, which is enough to tell its language
_TELLING = 2 * SAMPLE_RATE  # the evidence of a shorter stretch counts for less

Span = tuple[int, int]  # samples


class Part(NamedTuple):
    """Samples of a clip that are decoded on their own."""

    start: int
    end: int
    language: str | None


def with_language(row: Row, language: str | None) -> Row:
    return replace(row, utterance=row.utterance._replace(language=language))


def evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the rows, from the first to the last."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]


def must_detect(model: Recogniser, language: str | None) -> bool:
    """Whether decoding detects the language of a row that has this one."""
    return model.languages is not None and model.languages.must_detect(language)


def detect_rows(model: Recogniser, encoded: Encoded, batch: Batch, bonus: Scores) -> tuple[Encoded, Batch]:
    """Gives each row that needs it the likeliest language, from the encoding that the search will use."""
    needed = [must_detect(model, row.utterance.language) for row in batch.rows]
    if not any(needed):
        return encoded, batch
    rows = []
    for row, is_needed, scores in zip(batch.rows, needed, model.language_scores(batch, encoded), strict=True):
        if is_needed:
            row = with_language(row, likeliest(scores, bonus))
        rows.append(row)
    batch = replace(batch, rows=tuple(rows))
    return model.with_prompts(encoded, batch), batch


def sample_of_corpus(
    corpus: Corpus, model: Recogniser, language: str | None, retry_policy: RetryPolicy | None
) -> list[LongClip]:
    """Clips from all over a corpus whose language must be detected. Every rank finds the same ones."""
    index = corpus.index
    if not any(must_detect(model, language or each) for each in index.meta["languages"]):
        return []
    places = np.flatnonzero(corpus.chosen & (index.samples > 0))
    if index.fetches_whole_groups:  # clips from all over would fetch much of the corpus twice
        places = places[:_SAMPLE_POOL]

    def read(row: Row, start: int, count: int) -> np.ndarray:
        return (retry_policy or RetryPolicy()).until_available(partial(read_part, row, start, count))

    clips = []
    for place in evenly_spaced(places, _SAMPLE_POOL).tolist():
        row = Row(index[place], int(index.samples[place]), place=place)
        if must_detect(model, language or row.utterance.language):
            clips.append(LongClip(row, partial(read, row)))
    return clips


@dataclass(frozen=True)
class LanguageDetector:
    """Runs a model that detects languages on excerpts of clips."""

    model: Recogniser
    forward: Forward
    bonus: Scores  # the log-prior of each language

    def bonus_of_corpus(self, clips: Sequence[LongClip]) -> Scores:
        """The prior that a sample of these clips gives. Those without speech, or that cannot be read, have no say."""
        if len(clips) < _FEWEST_CLIPS:
            return self.bonus
        excerpts = []
        for place in evenly_spaced(np.arange(len(clips)), _SAMPLE_CLIPS).tolist():
            try:
                samples = _excerpt(clips[place], (0, clips[place].row.samples), self._excerpt_samples)
            except AudioError:  # it is reported when the clip is transcribed
                continue
            if has_speech(samples):
                excerpts.append((clips[place].row, samples))
        return bonus_from(self._scores(excerpts, quick=True), self.bonus)

    def changes_language(self, clip: LongClip) -> bool:
        """Whether the clip's language must be detected, and is not the same throughout."""
        if not must_detect(self.model, clip.row.utterance.language):
            return False
        stretches = _stretches(clip)
        return len(stretches) > 1 and len(self._runs(clip, stretches, is_sure=False)) > 1

    def parts(self, clip: LongClip, spans: Sequence[Span]) -> list[Part]:
        """These spans of a clip, each with its language, and cut wherever that changes."""
        language = clip.row.utterance.language
        if not (spans and must_detect(self.model, language)):
            return [Part(start, end, language) for start, end in spans]
        runs = self._runs(clip, _stretches(clip) or spans, is_sure=True)
        cuts = [(before.end + after.start) // 2 for before, after in pairwise(runs)]
        parts = []
        for run, (first, last) in zip(runs, pairwise([0, *cuts, clip.row.samples]), strict=True):
            for start, end in spans:
                part = Part(max(start, first), min(end, last), run.language)
                if part.end - part.start >= SHORTEST_SAMPLES:
                    parts.append(part)
        return parts

    @property
    def _excerpt_samples(self) -> int:
        return min(_EXCERPT, self.model.longest_clip)

    def _runs(self, clip: LongClip, stretches: Sequence[Span], is_sure: bool) -> list[Part]:
        """Joins the neighbouring stretches of one language.

        Quick scores propose the runs, and the model's best scores confirm those that are short. Unless the result
        must be `is_sure`, a single run is not confirmed.
        """
        scores = list(self._of_spans(clip, stretches, self._excerpt_samples, quick=True))
        weights = [min((end - start) / _TELLING, 1.0) for start, end in stretches]
        bonus = bonus_within(scores, self.bonus)
        runs = _joined(stretches, likeliest_sequence(scores, weights, bonus))
        if len(runs) == 1 and not is_sure:
            return runs
        longest = self.model.longest_clip
        spans = [(run.start, run.end) for run in runs]
        short = [(start, end) for start, end in spans if end - start <= longest]
        confirmed = dict(zip(short, self._of_spans(clip, short, longest, quick=False), strict=True))
        evidence = []
        weights = []
        for run, span in zip(runs, spans, strict=True):
            certain = {language: 0.0 if language == run.language else -np.inf for language in scores[0]}
            evidence.append(confirmed.get(span, certain))
            weights.append(min((run.end - run.start) / _TELLING, 1.0))
        return _joined(spans, likeliest_sequence(evidence, weights, bonus))

    def _of_spans(self, clip: LongClip, spans: Sequence[Span], most: int, quick: bool) -> Iterator[Scores]:
        """The scores of each span's middle. A long recording is read a few spans at a time."""
        count = _SAMPLE_CLIPS if quick else max(int(DEFAULT_BATCH_SECONDS * SAMPLE_RATE / most), 1)
        for first in range(0, len(spans), count):
            excerpts = [(clip.row, _excerpt(clip, span, most)) for span in spans[first : first + count]]
            yield from self._scores(excerpts, quick)

    def _scores(self, excerpts: Sequence[tuple[Row, np.ndarray]], quick: bool) -> list[Scores]:
        found: dict[int, Scores] = {}
        if not excerpts:
            return []
        lengths = np.array([len(samples) for _, samples in excerpts], np.int64)
        for places in batches_by_cost(lengths, DEFAULT_BATCH_SECONDS * SAMPLE_RATE):
            chosen = [excerpts[place] for place in places]
            rows = [with_language(Row(row.utterance, len(samples)), AUTO) for row, samples in chosen]
            batch = Batch.of([torch.from_numpy(samples) for _, samples in chosen], rows)
            found.update(zip(places.tolist(), self.forward(partial(scores_of, quick), batch), strict=True))
        return [found[place] for place in range(len(excerpts))]


def scores_of(quick: bool, model: Recogniser, batch: Batch) -> list[dict[str, float]]:
    """The log-probabilities of each row's languages. It is called through a `Forward`."""
    if quick:
        return model.language_scores(batch, model.encode_briefly(batch))
    return model.language_scores(batch, model.encode_batch(batch, for_search=True))


def _stretches(clip: LongClip) -> list[Span]:
    return [(start, end) for start, end in speech_spans(clip.read, clip.row.samples, _PAUSE_SECONDS).tolist()]


def _excerpt(clip: LongClip, span: Span, most: int) -> np.ndarray:
    start, end = span
    count = min(end - start, most)
    return audible(clip.read((start + end - count) // 2, count))


def _joined(spans: Sequence[Span], languages: Iterable[str]) -> list[Part]:
    runs = []
    for language, group in groupby(zip(spans, languages, strict=True), lambda pair: pair[1]):
        members = [span for span, _ in group]
        runs.append(Part(members[0][0], members[-1][1], language))
    return runs
