"""A folder of audio with a metadata.csv or metadata.jsonl that has `file_name` and a text column."""

from collections.abc import Iterator
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.data.manifests.meaning import with_meaning
from asr_train.data.manifests.source import Source
from asr_train.data.manifests.text_files import table

_TEXT_COLUMNS = ("text", "transcription", "transcript", "sentence")


def recognises(source: Source) -> bool:
    return bool(_metadata(source)) or "file_name" in source.json_keys or source.has_columns("file_name")


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        if len(found := _metadata(source)) != 1:
            raise UserError(f"{source.path} has {len(found)} metadata files. Name the one to read.")
        source = source.at(found[0])
    for record in source.json_records() if source.json_keys else table(source.path, ["file_name"]):
        columns = [name for name in _TEXT_COLUMNS if name in record.values]
        if len(columns) != 1:
            present = ", ".join(filter(None, record.values))
            raise record.error(
                f"exactly one of {', '.join(_TEXT_COLUMNS)} must hold the text, but there are: {present}"
            )
        written = record.required("file_name")
        utterance = Utterance(
            record.label("id") or source.name_for(written),
            source.audio(record, written),
            record.text(*columns),
            record.label("speaker", "speaker_id"),
            record.label("language"),
            **record.annotations(),
        )
        yield with_meaning(source, record, utterance)


def _metadata(source: Source) -> list[Path]:
    names = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
    return [path for path in source.path.iterdir() if path.name.lower() in names] if source.path.is_dir() else []
