"""Cuts a long utterance into short ones by what a model heard in it, for `align` and for a run alike."""

from functools import partial

import numpy as np

from asr_train.core.batch import Row
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.data.index.table import Index
from asr_train.data.loading.loader import read_part
from asr_train.data.targets import TextEncoder
from asr_train.inference.cutting import Cut, Cuts, Limits, cut_recording
from asr_train.inference.transcript import Transcript
from asr_train.longform.pauses import quiet_spans
from asr_train.models.contract import Recogniser


def align_recording(row: Row, transcript: Transcript, limits: Limits) -> Cuts:
    """The cuts of one utterance, of which the model heard `transcript`. Raises AudioError."""
    quiet = quiet_spans(partial(read_part, row), row.samples)
    return cut_recording(row.utterance.text or "", transcript.words or [], quiet, row.samples / SAMPLE_RATE, limits)


def cut_utterance(whole: Utterance, number: int, cut: Cut) -> Utterance:
    start = round(whole.audio.start + cut.start, 3)
    audio = whole.audio._replace(start=start, duration=round(cut.end - cut.start, 3))
    return whole._replace(
        id=f"{whole.id}-{number:04d}", audio=audio, text=cut.text, stated_duration=None, rejected=None
    )


def times_words(model: Recogniser) -> bool:
    return any(head.times_words for head in model.named_heads().values())


def fits_whole(index: Index, text_encoder: TextEncoder, model: Recogniser) -> np.ndarray:
    """[rows]: whether the model can be trained on each as it is."""
    targets = text_encoder.targets(index)
    return model.fits(index.samples.astype(np.int64), targets["tokens"], targets["repeats"])


def rows_to_cut(index: Index, text_encoder: TextEncoder, model: Recogniser) -> list[int]:
    """The transcribed rows that are too long for the model, in audio or in tokens, and that cutting could help."""
    would_be_cut = index.samples > Limits().max_seconds * SAMPLE_RATE
    is_long = (index.samples > model.longest_clip) | (would_be_cut & ~fits_whole(index, text_encoder, model))
    rows = np.flatnonzero(is_long & ~index.columns["untranscribed"]).tolist()
    return [row for row in rows if _can_be_cut(index[row])]


def _can_be_cut(utterance: Utterance) -> bool:
    """A translation is not in the order of the speech, and a rejected transcript belongs to the whole clip."""
    return (utterance.task or "").lower() != "translate" and utterance.rejected is None
