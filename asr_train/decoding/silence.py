"""Tells text that a model invents where nobody speaks from text that it has heard."""

from collections.abc import Sequence

from asr_train.audio.levels import SILENT_PEAK
from asr_train.core.batch import Batch
from asr_train.models.heads.window_reader import WindowReader
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis

_LIKELY_NO_SPEECH = 0.6
_DOUBTFUL = -1.0  # log-probability for each token
_FEW_TOKENS = 8  # as in "Thank you.", of which a model can be very sure


def invented_in_silence(reader: WindowReader, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis]) -> list[bool]:
    """The model's own verdict is not enough, since it also gives a high one to long windows of clear speech."""
    silent = (batch.waveforms.abs().amax(1) < SILENT_PEAK).tolist()
    doubtful = [
        len(each.tokens) <= _FEW_TOKENS
        or each.log_probability / (len(each.tokens) + 1) < _DOUBTFUL
        or reader.has_failed(each.tokens)
        for each in best
    ]
    if not any(doubtful):
        return list(silent)
    verdicts = zip(silent, doubtful, reader.impressions(encoded, batch), strict=True)
    return [is_silent or (doubt and heard.no_speech > _LIKELY_NO_SPEECH) for is_silent, doubt, heard in verdicts]
