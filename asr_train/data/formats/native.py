"""Our own JSON lines, and the folders that `asr-train pack` writes."""

from collections.abc import Iterator
from typing import Any

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import completed, use_usual_names
from asr_train.data.formats.source import Source, checked, segment_length
from asr_train.data.formats.text_files import Record

PACK_INDEX = "index.jsonl"
_AUDIO_FIELDS = {  # each key's field in an AudioRef
    "channel": "channel",
    "shard_offset": "offset",
    "shard_size": "size",
    "shard_member": "member",
    "audio_speed": "speed",
    "audio_gain": "gain",
    "parquet_column": "column",
    "parquet_row_group": "row_group",
    "parquet_row": "row",
}


def recognises(source: Source) -> bool:
    if "audio" in source.json_keys and source.first_record:
        return not isinstance(source.first_record.values["audio"], dict)
    return (source.path / PACK_INDEX).is_file()


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        source = source.at(source.path / PACK_INDEX)
    for record in source.json_records():
        if source.options.version > 1:  # the ID is left as it was released, since stored transcripts refer to it
            use_usual_names(record, ("speaker", "language", "start", "end"))
        written = record.required("audio")
        start = record.number("start")
        duration = record.number("duration")
        length = None if start is None else duration
        if length is None and source.options.version > 1:
            length = segment_length(record, start, record.number("end"))
        utterance = Utterance(
            record.label("id") or source.name_for(written, start),
            _placed(source.audio(record, written, start, length), record, source.options.version),
            record.text("text"),
            record.label("speaker"),
            record.label("language"),
            record.label("prompt"),
            record.label("task"),
            duration,
            **record.annotations(),
        )
        yield completed(source, record, utterance, own_times=("start", "end"))


def _placed(audio: AudioRef, record: Record, version: int) -> AudioRef:
    if record.values.keys().isdisjoint(_AUDIO_FIELDS):
        return audio
    offset = record.whole("shard_offset")
    size = record.whole("shard_size")
    speed = record.number("audio_speed")
    gain = record.number("audio_gain")
    if (offset is None) != (size is None):
        raise record.error("'shard_offset' and 'shard_size' go together")
    if record.label("shard_member") and offset != 0:
        raise record.error("'shard_member' needs a 'shard_offset' of 0, and the tar file's size in 'shard_size'")
    audio = audio._replace(
        channel=record.whole("channel") if version < 2 else None,  # which `meaning` reads now
        offset=offset,
        size=size,
        member=record.label("shard_member"),
        speed=1.0 if speed is None else speed,
        gain=1.0 if gain is None else gain,
        column=record.label("parquet_column"),
        row_group=record.whole("parquet_row_group") or 0,
        row=record.whole("parquet_row") or 0,
    )
    return checked(audio, record)


def as_row(utterance: Utterance, duration: float | None) -> dict[str, Any]:
    """What `read` turns back into the same utterance."""
    audio = utterance.audio
    optional = {
        "speaker": utterance.speaker,
        "language": utterance.language,
        "prompt": utterance.prompt,
        "task": utterance.task,
        **utterance.annotations,
        **{
            key: value
            for key, name in _AUDIO_FIELDS.items()
            if (value := getattr(audio, name)) != AudioRef._field_defaults[name]
        },
    }
    return {
        "id": utterance.id,
        "audio": f"{audio.path} |" if audio.command else audio.path,
        "start": audio.start,
        "duration": duration,
        "text": utterance.text,
    } | {key: value for key, value in optional.items() if value is not None}
