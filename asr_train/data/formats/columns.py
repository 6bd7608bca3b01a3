"""Any table or JSON whose columns have usual names, or the names that the user gives."""

from collections.abc import Iterator, Mapping

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.data.formats import text_files
from asr_train.data.formats.roles import (
    NAMES,
    USUAL,
    Columns,
    first_among,
    flattened,
    has_role,
    how_to_name,
    named_by_user,
    records_to_use,
    utterance_of,
)
from asr_train.data.formats.source import DataSource, Format
from asr_train.data.formats.text_files import Record


def recognises(source: DataSource) -> bool:
    if source.path.is_dir():
        return False
    return bool(source.options.columns) or has_role("audio", first_names(source))


def has_audio_and_text(source: DataSource) -> bool:
    names = first_names(source)
    return has_role("audio", names) and has_role("text", names)


def first_names(source: DataSource) -> list[str]:
    """The columns of a table, or the keys of the first row. A key within another is written as outer.inner."""
    if source.first_record:
        return list(next(_rows(source.first_record)).values)
    named = named_by_user(source)
    headers = [list(filter(None, names)) for _, _, names in text_files.possible_headers(source.path)]
    headers = [names for names in headers if len(names) > 1 and _could_be_a_header(names, named)]
    return max(headers, key=lambda names: len(set(names).intersection(named.values())), default=[])


def _could_be_a_header(names: list[str], named: Mapping[str, str]) -> bool:
    """Whether these are names of columns. One usual name is not enough: prose may have it between commas."""
    if any(name.endswith(tuple(AUDIO_SUFFIXES)) for name in names):
        return False
    has_text_or_id = has_role("text", names) or bool(first_among(NAMES["id"], names))
    return not set(names).isdisjoint(named.values()) or (has_role("audio", names) and has_text_or_id)


def read(source: DataSource) -> Iterator[Utterance]:
    known: dict[tuple[str, ...], Columns] = {}  # the rows of JSON may differ in their keys
    for record in _records(source):
        keys = tuple(filter(None, record.values))
        if keys not in known:
            names = list(keys)
            if known:  # a column that the user names must be in the first row, but a later row may lack it
                names += filter(None, named_by_user(source).values())
            known[keys] = Columns.of(source, dict.fromkeys(names))
        yield utterance_of(source, known[keys].by_roles(record))


def _records(source: DataSource) -> Iterator[Record]:
    if source.first_record:
        return (row for record in records_to_use(source) for row in _rows(record))
    names = [] if source.path.is_dir() else first_names(source)
    if not names:
        how = how_to_name("audio")
        raise UserError(f"{source.path} has no header with a column of audio. Add one, or name it with {how}.")
    return text_files.table(source.path, names, quotes_with_tabs=False)


def _rows(record: Record) -> Iterator[Record]:
    """The record itself, or a row for each of its segments, with its fields but for its ID, text and length."""
    values = flattened(record)
    segments = record.values.get("segments")
    if not (isinstance(segments, list) and segments and isinstance(segments[0], dict)):
        yield record.nested(values)
        return
    own = {*NAMES["id"], *USUAL["text"], "duration", "segments"}
    shared = {key: value for key, value in values.items() if key.rpartition(".")[2] not in own}
    for segment in record.records("segments"):
        # Whisper numbers the segments of each recording from 0, which is no ID.
        inner = {key: value for key, value in flattened(segment).items() if key != "id" or isinstance(value, str)}
        yield record.nested(shared | inner)


COLUMNS = Format(recognises, read)
