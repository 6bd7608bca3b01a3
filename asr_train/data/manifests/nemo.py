"""NeMo's JSON lines."""

from collections.abc import Iterator

from asr_train.core.errors import counted, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.manifests.meaning import with_meaning
from asr_train.data.manifests.source import Source
from asr_train.data.manifests.text_files import Record


def recognises(source: Source) -> bool:
    return "audio_filepath" in source.json_keys


def read(source: Source) -> Iterator[Utterance]:
    for record in records_to_use(source):
        written = record.required("audio_filepath")
        yield utterance_of(source, record, source.audio(record, written))


def records_to_use(source: Source) -> Iterator[Record]:
    skipped = []
    for record in source.json_records():
        if source.options.version > 1 and record.values.get("_skipme"):
            skipped.append(record.required("audio_filepath"))
        else:
            yield record
    if skipped:
        source.note(f"{source.path}: left out {counted(len(skipped), 'row')} marked _skipme: {some(skipped)}")


def utterance_of(source: Source, record: Record, recording: AudioRef) -> Utterance:
    offset, duration = record.number("offset"), record.number("duration") or None
    utterance = Utterance(
        source.name_for(record.required("audio_filepath"), offset),
        recording if offset is None else recording._replace(start=offset, duration=duration),
        record.text("text", *["answer"] * (source.options.version > 1)),
        record.label("speaker", "speaker_id"),
        record.label("lang"),
        stated_duration=duration,
        **record.annotations(),
    )
    return with_meaning(source, record, utterance)
