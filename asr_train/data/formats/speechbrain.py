"""SpeechBrain's CSV, and its JSON object keyed by ID."""

import os
import re
from collections.abc import Iterator
from functools import partial

from asr_train.audio.reading import AudioError, measure
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import ROOT_SETTING, Source, segment_length
from asr_train.data.formats.text_files import Record, table
from asr_train.data.retries import RetryPolicy

_COLUMNS = ("id", "wav")
_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/*")


def recognises(source: Source) -> bool:
    return source.json_keys.issuperset(_COLUMNS) or source.has_columns(*_COLUMNS)


def read(source: Source) -> Iterator[Utterance]:
    for record in source.json_records() if source.json_keys else table(source.path, _COLUMNS):
        if isinstance(record.values.get("wav"), dict):
            clip = record.nested(record.values["wav"])
            audio = _audio(source, clip, clip.required("file"))
        else:
            audio = _audio(source, record, record.required("wav"))
        utterance = Utterance(
            record.required("id"),
            audio,
            record.text("wrd", "words", "transcript", "text"),
            record.label("spk_id"),
            stated_duration=record.number("duration"),
        )
        yield completed(source, record, utterance, own_times=("start", "stop"))


def _audio(source: Source, record: Record, written: str) -> AudioRef:
    placeholder = _PLACEHOLDER.match(written)
    audio = source.reachable(source.audio(record, _PLACEHOLDER.sub("", written)))
    if source.options.text_only:
        return audio
    if placeholder and not source.options.audio_root and not (audio.remote or os.path.lexists(audio.path)):
        raise record.error(f"say which folder {placeholder[1]} stands for, with {ROOT_SETTING}")
    start = record.whole("start")
    stop = record.whole("stop")
    if not start and not stop:
        return audio
    length = segment_length(record, start, stop)
    try:
        rate = RetryPolicy().through_disk_faults(partial(measure, audio)).rate  # start and stop count samples
    except AudioError:
        return audio  # the index reports it
    return audio._replace(start=(start or 0) / rate, duration=length / rate if length else None)
