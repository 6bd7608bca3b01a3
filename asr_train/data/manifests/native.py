"""Our own JSON lines, and the folders that `asr-train pack` writes."""

from collections.abc import Iterator
from typing import Any

from asr_train.core.utterance import Utterance
from asr_train.data.manifests.source import Source

PACK_INDEX = "index.jsonl"


def recognises(source: Source) -> bool:
    return "audio" in source.json_keys or (source.path / PACK_INDEX).is_file()


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        source = Source(source.path / PACK_INDEX, source.options, source.trail)
    for record in source.json_records():
        written, start, duration = record.required("audio"), record.number("start"), record.number("duration")
        audio = source.audio(record, written, start, None if start is None else duration)
        if not record.values.keys().isdisjoint(("channel", "shard_offset", "shard_size")):
            offset, size = record.whole("shard_offset"), record.whole("shard_size")
            if (offset is None) != (size is None):
                raise record.error("'shard_offset' and 'shard_size' go together")
            audio = audio._replace(channel=record.whole("channel"), offset=offset, size=size)
        yield Utterance(
            record.label("id") or source.name_for(written, start),
            audio,
            record.text("text"),
            record.label("speaker"),
            record.label("language"),
            record.label("prompt"),
            record.label("task"),
            duration,
            **record.annotations(),
        )


def as_row(utterance: Utterance, duration: float | None) -> dict[str, Any]:
    """What `read` turns back into the same utterance."""
    audio = utterance.audio
    optional = {
        "speaker": utterance.speaker,
        "language": utterance.language,
        "prompt": utterance.prompt,
        "task": utterance.task,
        **utterance.annotations,
        "channel": audio.channel,
        "shard_offset": audio.offset,
        "shard_size": audio.size,
    }
    return {
        "id": utterance.id,
        "audio": f"{audio.path} |" if audio.command else audio.path,
        "start": audio.start,
        "duration": duration,
        "text": utterance.text,
    } | {key: value for key, value in optional.items() if value is not None}
