"""Tells the two kinds of rows without words apart: audio that teaches silence, and speech that is not transcribed."""

import unicodedata
from functools import partial

from asr_train.audio import reading
from asr_train.audio.speech import has_speech
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Reason
from asr_train.storage.retries import RetryPolicy

_BLOCK = 60 * SAMPLE_RATE  # samples that are in memory at a time


def is_wordless(text: str | None) -> bool:
    """Whether a text was given, but has only spaces, punctuation and invisible characters, if any."""
    if text is None or text[:1].isalnum():
        return False
    return all(unicodedata.category(character).startswith(("P", "Z", "Cc", "Cf")) for character in text)


def is_heard_speech(audio: AudioRef) -> bool:
    """Whether a clip that was not indexed can be read here, and holds speech."""
    try:
        recording = reading.measure(audio)
        _, frames = recording.span(audio)
    except reading.AudioError:
        return False
    return may_hold_speech(audio, int(frames * SAMPLE_RATE / (recording.rate * audio.speed)))


def may_hold_speech(audio: AudioRef, samples: int) -> bool:
    """Whether speech is heard in a clip of this length. One that cannot be decoded is not known to be without."""
    for start in range(0, samples, _BLOCK):
        seconds = min(_BLOCK, samples - start) / SAMPLE_RATE
        part = audio._replace(start=audio.start + start / SAMPLE_RATE, duration=seconds)
        try:
            block = RetryPolicy().through_disk_faults(partial(reading.load, part))
        except reading.AudioError as error:
            return not (start and error.reason is Reason.EMPTY_AUDIO)  # a stated length may overshoot the end
        if has_speech(block):
            return True
    return False
