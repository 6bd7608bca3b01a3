"""Our own JSON lines, and the folders that `asr-train pack` writes."""

from collections.abc import Iterator
from typing import Any

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.layouts import fits
from asr_train.data.formats.roles import Layout
from asr_train.data.formats.rows import first_names, read_rows
from asr_train.data.formats.source import DataSource, Format, require_plausible_changes
from asr_train.data.formats.text_files import Record

PACK_INDEX = "index.jsonl"
_AUDIO_FIELDS = {  # each key's field in an AudioRef
    "shard_offset": "offset",
    "shard_size": "size",
    "shard_member": "member",
    "audio_speed": "speed",
    "audio_gain": "gain",
    "parquet_column": "column",
    "parquet_row_group": "row_group",
    "parquet_row": "row",
}


def recognises(source: DataSource) -> bool:
    if source.first_record:
        return fits(_LAYOUT, first_names(source))
    return (source.path / PACK_INDEX).is_file()


def read(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        source = source.at(source.path / PACK_INDEX)
    return read_rows(source, _LAYOUT)


def _locate(source: DataSource, record: Record, written: str) -> AudioRef:
    """The audio with its place in a larger file, its speed and its gain."""
    audio = source.audio(record, written)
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
        offset=offset,
        size=size,
        member=record.label("shard_member"),
        column=record.label("parquet_column"),
        row_group=record.whole("parquet_row_group") or 0,
        row=record.whole("parquet_row") or 0,
    )
    if speed is not None:
        audio = audio._replace(speed=speed)
    if gain is not None:
        audio = audio._replace(gain=gain)
    require_plausible_changes(audio, record)
    return audio


def as_row(utterance: Utterance, duration: float | None) -> dict[str, Any]:
    """The row that `read` turns back into the same utterance."""
    audio = utterance.audio
    optional = {
        "speaker": utterance.speaker,
        "language": utterance.language,
        "prompt": utterance.prompt,
        "task": utterance.task,
        **utterance.annotations,
        "channel": audio.channel,
    }
    for key, name in _AUDIO_FIELDS.items():
        value = getattr(audio, name)
        if value != AudioRef._field_defaults[name]:
            optional[key] = value
    row = {
        "id": utterance.id,
        "audio": f"{audio.path} |" if audio.command else audio.path,
        "start": audio.start,
        "duration": duration,
        "text": utterance.text,
    }
    row |= {key: value for key, value in optional.items() if value is not None}
    return row | (utterance.other_columns or {})


# It takes no other column for the ID, by which stored transcripts refer to their rows.
_LAYOUT = Layout(
    {"id": ("id",), "audio": ("audio",), "text": ("text",)}, own=_AUDIO_FIELDS, prefers_duration=True, locate=_locate
)
NATIVE = Format(recognises, read)
