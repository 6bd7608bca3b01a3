"""Tells text that a model invents where nobody speaks from text that it has heard."""

from collections.abc import Sequence

from asr_train.audio.levels import is_silent, is_steady
from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.heads.window_reader import WindowReader
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis

_LIKELY_NO_SPEECH = 0.6
_PERHAPS_NO_SPEECH = 0.1
_DOUBTFUL = -1.0  # log-probability for each token
_FEW_TOKENS = 8  # as in "Thank you.", of which a model can be very sure
_FEW_WORDS = 3 * SAMPLE_RATE  # Whisper takes a clip this short for silence, since most of its window is


def invented_in_silence(reader: WindowReader, encoded: Encoded, batch: Batch, best: Sequence[Hypothesis]) -> list[bool]:
    """The model's own verdict is not enough: it is high for much clear speech, and low for much noise."""
    audio = [waveform[: row.samples].cpu().numpy() for row, waveform in zip(batch.rows, batch.waveforms, strict=True)]
    limits = []  # for each row, the probability of no speech above which its text is dropped
    for samples, each in zip(audio, best, strict=True):
        is_doubtful = each.log_probability / (len(each.tokens) + 1) < _DOUBTFUL
        if (is_doubtful or len(each.tokens) <= _FEW_TOKENS or reader.has_failed(each.tokens)) and is_steady(samples):
            limits.append(_PERHAPS_NO_SPEECH)
        else:
            limits.append(_LIKELY_NO_SPEECH if is_doubtful and len(samples) > _FEW_WORDS else 1)
    verdicts = [each.no_speech for each in reader.impressions(encoded, batch)] if min(limits) < 1 else [0] * len(best)
    return [is_silent(own) or verdict > limit for own, verdict, limit in zip(audio, verdicts, limits, strict=True)]
