"""Finds out whether a run teaches its model to write for sounds that are not speech, such as tones or birdsong."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from asr_train.audio.reading import AudioError
from asr_train.audio.speech import has_speech
from asr_train.core.batch import Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.loading.loader import read_part, read_row
from asr_train.engine.ranks import Ranks
from asr_train.inference.config import DecodingConfig

logger = logging.getLogger(__name__)

_MOST_ROWS = 64  # that are tried of each corpus
_MAJORITY = 5  # clips that settle what a corpus holds
_LONGEST = 60 * SAMPLE_RATE  # that is read of a clip


def decoding_for(
    config: DecodingConfig, train: list[Corpus], ranks: Ranks, stored: bool | None = None
) -> DecodingConfig:
    """The decoding of the run's model. Unless the user has decided, it has no detector if that would mute a corpus.

    A resumed run keeps the decision that it has `stored`.
    """
    if config.speech_detector is not None:
        return config
    if stored is not None:
        return replace(config, speech_detector=stored)
    name = ranks.on_main(lambda: next((corpus.name for corpus in train if _is_not_speech(corpus)), None))
    if name is None:
        return replace(config, speech_detector=True)
    logger.info("The transcribed clips of %s are not speech, so this model decodes without the speech detector.", name)
    return replace(config, speech_detector=False)


def _is_not_speech(corpus: Corpus) -> bool:
    with_speech = 0
    without = 0
    for samples in _transcribed_clips(corpus):
        if has_speech(samples):
            with_speech += 1
        else:
            without += 1
        if _MAJORITY in (with_speech, without):
            break
    return without > with_speech


def _transcribed_clips(corpus: Corpus) -> Iterator[np.ndarray]:
    """The audio of some rows that have text. Those of a remote corpus are its first, which are fetched together."""
    index = corpus.index
    rows = corpus.rows
    if index.uses_block_cache:
        rows = rows[:_MOST_ROWS]
    else:
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _MOST_ROWS), replace=False)
    for place in rows.tolist():
        row = Row(index[place], int(index.samples[place]))
        if not row.utterance.text:
            continue
        try:
            if row.samples > _LONGEST:
                yield read_part(row, 0, _LONGEST)
            else:
                yield read_row(row)
        except AudioError:  # the loader waits for it, or reports it
            continue
