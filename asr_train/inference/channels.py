"""Transcribes a recording's channels apart, as the sides of a call, and merges them by time."""

from collections.abc import Mapping

from asr_train.audio import reading
from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef
from asr_train.inference.subtitles import turns_of
from asr_train.inference.transcript import Transcript
from asr_train.text.scripts import join

_MOST_CHANNELS = 16


def channels_of(audio: AudioRef) -> list[AudioRef]:
    """A clip that names its channel has only that."""
    if audio.channel is not None:
        return [audio]
    count = reading.measure(audio).channels
    if count > _MOST_CHANNELS:
        raise UserError(f"{audio.place} has {count} channels, and at most {_MOST_CHANNELS} are transcribed apart.")
    return [audio._replace(channel=number) for number in range(count)]


def merged(by_speaker: Mapping[str, Transcript]) -> Transcript:
    """Each transcript must have times. A turn is as long as a subtitle, and stays whole while another speaker talks."""
    channels = by_speaker.values()
    turns = turns_of({speaker: (each.words or (), each.segments or ()) for speaker, each in by_speaker.items()})
    text = join(turn.segment.text for turn in turns)
    score = sum(each.nbest[0][1] for each in channels)
    words = sorted((word for each in channels for word in each.words or ()), key=lambda word: word.start)
    confidence = min(each.confidence for each in channels)
    language = max(channels, key=lambda each: len(each.text)).language
    segments = [turn.segment for turn in turns]
    return Transcript([(text, score)], words, confidence, segments, language=language, turns=turns)
