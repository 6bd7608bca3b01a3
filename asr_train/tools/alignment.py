"""Aligns each recording of a corpus with its transcript."""

from functools import partial

from asr_train.core.batch import Row
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.loading.loader import read_part
from asr_train.inference.transcript import Transcript
from asr_train.longform.pauses import quiet_spans
from asr_train.tools.cutting import Cuts, Limits, cut_recording


def align(row: Row, heard: Transcript, limits: Limits) -> Cuts:
    quiet = quiet_spans(partial(read_part, row), row.samples)
    return cut_recording(row.utterance.text or "", heard.words or [], quiet, row.samples / SAMPLE_RATE, limits)
