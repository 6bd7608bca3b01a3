"""WeNet's raw data.list."""

from collections.abc import Iterator

from asr_train.core.utterance import Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source, segment_length


def recognises(source: Source) -> bool:
    return "wav" in source.json_keys and not source.json_keys.isdisjoint({"key", "txt"})


def read(source: Source) -> Iterator[Utterance]:
    for record in source.json_records():
        written = record.required("wav")
        start = record.number("start")
        duration = segment_length(record, start, record.number("end"))
        utterance = Utterance(
            record.label("key") or source.name_for(written, start),
            source.audio(record, written, start, duration),
            record.text("txt"),
            record.label("speaker", "spk"),
            record.label("lang"),
            stated_duration=duration,
            **record.annotations(),
        )
        yield completed(source, record, utterance, own_times=("start", "end"))
