"""Aligns each recording of a corpus with its transcript."""

from functools import partial

from asr_train.core.batch import Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.curation.cutting import Cuts, Limits, cut_recording
from asr_train.curation.pauses import quiet_spans
from asr_train.data.loader import read_part
from asr_train.decoding.transcript import Transcript


def align(row: Row, heard: Transcript, limits: Limits) -> Cuts:
    quiet = quiet_spans(partial(read_part, row), row.samples)
    return cut_recording(row.utterance.text or "", heard.words or [], quiet, row.samples / SAMPLE_RATE, limits)
