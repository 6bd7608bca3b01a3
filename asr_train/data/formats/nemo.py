"""NeMo's JSON lines."""

from collections.abc import Iterator

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source
from asr_train.data.formats.task_fields import records_to_use
from asr_train.data.formats.text_files import Record


def recognises(source: Source) -> bool:
    return "audio_filepath" in source.json_keys


def read(source: Source) -> Iterator[Utterance]:
    for record in records_to_use(source):
        written = record.required("audio_filepath")
        yield utterance_of(source, record, source.audio(record, written))


def utterance_of(source: Source, record: Record, recording: AudioRef) -> Utterance:
    offset = record.number("offset")
    duration = record.number("duration") or None
    utterance = Utterance(
        source.name_for(record.required("audio_filepath"), offset),
        recording if offset is None else recording._replace(start=offset, duration=duration),
        record.text("text", *["answer"] * (source.options.version > 1)),
        record.label("speaker", "speaker_id"),
        record.label("lang"),
        stated_duration=duration,
        **record.annotations(),
    )
    return completed(source, record, utterance, own_times=("offset",))
