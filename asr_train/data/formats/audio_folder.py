"""A folder of audio with a metadata.csv or metadata.jsonl that has `file_name` and a text column."""

from collections.abc import Iterator
from pathlib import Path

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source
from asr_train.data.formats.splits import USUAL_NAMES, chosen_split
from asr_train.data.formats.text_files import table

_TEXT_COLUMNS = ("text", "transcription", "transcript", "sentence")


def recognises(source: Source) -> bool:
    return (
        bool(_metadata(source.path) or _splits(source))
        or "file_name" in source.json_keys
        or source.has_columns("file_name")
    )


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        splits = {} if _metadata(source.path) else _splits(source)
        folder = chosen_split(source, splits) if splits else source.path
        found = _metadata(folder)
        if len(found) != 1:
            raise UserError(f"{folder} has {len(found)} metadata files. Name the one to read.")
        source = source.at(found[0])
    folders = set()
    for record in source.json_records() if source.json_keys else table(source.path, ["file_name"]):
        columns = [name for name in _TEXT_COLUMNS if name in record.values]
        if len(columns) != 1 and "text" not in (source.options.columns or ()):
            present = ", ".join(filter(None, record.values))
            raise record.error(
                f"exactly one of {', '.join(_TEXT_COLUMNS)} must hold the text, but there are: {present}"
            )
        written = record.required("file_name")
        folders |= set(written.lower().split("/")[:-1]).intersection(USUAL_NAMES)
        utterance = Utterance(
            record.label("id") or source.name_for(written),
            source.audio(record, written),
            record.text(*columns),
            record.label("speaker", "speaker_id"),
            record.label("language"),
            **record.annotations(),
        )
        yield completed(source, record, utterance)
    if len(folders) > 1:
        source.note(
            f"{source.path} has clips of {some(sorted(folders))}, which are all read. Give each its own metadata."
        )


def _metadata(folder: Path) -> list[Path]:
    names = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
    if folder.is_dir():
        return [path for path in folder.iterdir() if path.name.lower() in names]
    return []


def _splits(source: Source) -> dict[str, Path]:
    """The folders such as train and data/test that have metadata of their own."""
    if source.options.version < 2 or not (source.options.transcripts_beside and source.path.is_dir()):
        return {}
    parents = (source.watch(each) for each in (source.path, source.path / "data") if each.is_dir())
    folders = (path for parent in parents for path in parent.iterdir() if path.name.lower() in USUAL_NAMES)
    return {folder.name: folder for folder in folders if _metadata(folder)}
