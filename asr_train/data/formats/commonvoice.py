"""A Common Voice TSV or its folder, with its audio in clips/."""

import re
from collections.abc import Iterator

from asr_train.core.utterance import Utterance
from asr_train.data.formats.roles import completed
from asr_train.data.formats.source import Source
from asr_train.data.formats.splits import chosen_split
from asr_train.data.formats.text_files import table

_COLUMNS = ("path", "sentence")
_CLIP_NAME = re.compile(r"common_voice_([A-Za-z-]+)_\d+")


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return (source.path / "clips").is_dir() and any(source.path.glob("*.tsv"))
    return source.has_columns(*_COLUMNS)


def read(source: Source) -> Iterator[Utterance]:
    if source.path.is_dir():
        tables = {path.stem: source.at(path) for path in sorted(source.path.glob("*.tsv"))}
        splits = {name: each for name, each in tables.items() if each.has_columns(*_COLUMNS)}
        source = chosen_split(source, splits or tables)
    clips = "clips/" if source.options.audio_root or (source.folder / "clips").is_dir() else ""
    for record in table(source.path, _COLUMNS, quotes_with_tabs=False):
        written = record.required("path")
        sentence = record.text("sentence")
        if sentence is None:
            raise record.error("the row ends before its sentence")
        utterance = Utterance(
            source.name_for(written),
            source.audio(record, written if "/" in written else clips + written),
            sentence,
            record.label("client_id"),
            record.label("locale"),
        )
        yield completed(source, record, utterance)


def locale_in_name(utterance: Utterance) -> str | None:
    """Early releases have no column for it. It is kept out of the rows, whose labels checkpoints hold a hash of."""
    found = _CLIP_NAME.search(utterance.id)
    if found:
        return found[1]
    return None
