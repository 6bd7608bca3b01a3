"""Finds texts that translate their audio, by the language that a model hears and the one that they are written in."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from asr_train.core.terminal import quoted
from asr_train.data.corpus import Corpus, scorable
from asr_train.data.loading.evaluation import Batching, corpus_batches
from asr_train.inference.languages import evenly_spaced, scores_of
from asr_train.inference.transcriber import plain_forward
from asr_train.models.contract import Recogniser
from asr_train.models.detection import Scores, likeliest
from asr_train.models.language import AUTO
from asr_train.text.languages import WIDELY_SPOKEN, language_code, language_of_texts

_CLIPS = 20  # that are listened to
_ROWS_READ = 100
_SURE = math.log(0.8)
_LEAST_SHARE = 0.7  # of the clips, in which one language is heard for sure


class Translation(NamedTuple):
    heard: str
    written: str
    example: str

    @property
    def is_certain(self) -> bool:
        """Models take a strong accent for the speaker's own language, and English jargon may look like Latin."""
        return self.written != "en" and self.written in WIDELY_SPOKEN

    def describe(self) -> str:
        return f"the model hears {self.heard}, and the text is in {self.written}, such as {quoted(self.example[:80])}"


def find_translation(
    corpus: Corpus, longest: int, listen: Callable[[np.ndarray], Mapping[int, Scores]]
) -> Translation | None:
    """`listen` gives the scores of the languages by row, for clips of at most `longest` samples."""
    index = corpus.index
    if not set(index.meta["tasks"]) <= {None, "transcribe"}:
        return None
    rows = scorable(corpus).rows
    texts = [index[row].text or "" for row in evenly_spaced(rows, _ROWS_READ).tolist()]
    written = language_of_texts(texts)
    short = rows[index.samples[rows] <= longest]
    if written is None or not len(short):
        return None
    sample = list(listen(evenly_spaced(short, _CLIPS)).values())
    sure = Counter(likeliest(scores, {}) for scores in sample if max(scores.values()) > _SURE)
    for language, count in sure.most_common(1):
        heard = language_code(language)
        # A small language is often heard as its large neighbour, but not as English.
        are_distinct = heard == "en" or (heard in WIDELY_SPOKEN and written in WIDELY_SPOKEN)
        if heard and heard != written and are_distinct and count >= _LEAST_SHARE * len(sample):
            return Translation(heard, written, texts[0])
    return None


def heard_translation(corpus: Corpus, model: Recogniser) -> Translation | None:
    """The same for a model outside a run. One that detects no languages finds none."""
    if not (model.languages and model.languages.detects):
        return None

    def listen(rows: np.ndarray) -> dict[int, Scores]:
        sample = replace(corpus, chosen=np.isin(np.arange(len(corpus.index)), rows))
        found: dict[int, Scores] = {}
        for loaded in corpus_batches(sample, model, Batching(), language=AUTO):
            if loaded.batch:
                scores = plain_forward(model)(partial(scores_of, False), loaded.batch)
                found.update(zip((row.place for row in loaded.batch.rows), scores, strict=True))
        return found

    return find_translation(corpus, model.longest_clip, listen)
