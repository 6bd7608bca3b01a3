"""NeMo's JSON lines."""

from collections.abc import Iterator

from asr_train.core.utterance import Utterance
from asr_train.data.manifests.source import Source


def recognises(source: Source) -> bool:
    return "audio_filepath" in source.json_keys


def read(source: Source) -> Iterator[Utterance]:
    for record in source.json_records():
        written = record.required("audio_filepath")
        offset, duration = record.number("offset"), record.number("duration") or None
        yield Utterance(
            source.name_for(written, offset),
            source.audio(record, written, offset, None if offset is None else duration),
            record.text("text"),
            record.label("speaker", "speaker_id"),
            record.label("lang"),
            stated_duration=duration,
            **record.annotations(),
        )
