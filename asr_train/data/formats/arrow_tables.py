"""A Parquet or Arrow file, as Hugging Face's `datasets` writes them. Audio within it is read in place."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import Columns, named_by_user, only_column, utterance_of
from asr_train.data.formats.source import DataSource, Format, stem_of
from asr_train.data.formats.text_files import MAX_LINE_CHARACTERS, Record, column_name
from asr_train.storage.paths import DataPath, local_copy, map_reads

MAX_GROUP_BYTES = 1 << 31  # of the columns that are read, since a row group is decoded at once
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARROW_HEADER_BYTES = 8  # after which an Arrow file holds a stream


class _Part(NamedTuple):
    rows: Any  # a pyarrow table of the wanted columns
    audio: list[AudioRef | None]  # what the file itself holds for each row


class _Layout(NamedTuple):
    roles: dict[str, str]  # of the columns that are read, by the file's own names
    clips: str | None  # the column of the audio's bytes, if there is one


def is_table(path: DataPath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def recognises(source: DataSource) -> bool:
    return is_table(source.path)


def read(source: DataSource) -> Iterator[Utterance]:
    import pyarrow as pa

    try:
        with source.path.open("rb") as file:
            is_parquet = file.read(4) == _PARQUET
        with ExitStack() as stack:
            kind = _Parquet if is_parquet else _Arrow
            yield from _utterances(source, kind(source.path, stack))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{source.path} cannot be read as Parquet or Arrow: {cause}. Fetch or write it again."
        ) from error


def _utterances(source: DataSource, table: "_Parquet | _Arrow") -> Iterator[Utterance]:
    roles, clips = _layout(source, table.schema)
    text_only = source.options.text_only
    class_names = _class_names(table.schema)
    number = 0
    for part in table.parts(list(roles), None if text_only else clips):
        values = {role: _values(part.rows, name, class_names.get(name)) for name, role in roles.items()}
        for place, audio in enumerate(part.audio):
            number += 1
            row = Record({role: column[place] for role, column in values.items()}, source.path, f"row {number}")
            if len(row.text("text") or "") > MAX_LINE_CHARACTERS:
                raise row.error(f"the text is longer than {MAX_LINE_CHARACTERS:,} characters")
            if audio:  # its times say where it was cut from, so they select a part of it only if the user names them
                row.values |= {role: None for role in ("start", "end") if role not in (source.options.columns or ())}
            if text_only and (clips or "audio" not in values):
                audio = AudioRef("")
            if clips or audio:
                row.values["id"] = _unique_id(source, row, number)
            yield utterance_of(source, row, audio)


def _unique_id(source: DataSource, row: Record, number: int) -> str:
    """An ID for a row. Some data sets have none, and some give every reading of a sentence the same."""
    position = f"{source.path.stem}-{number}"
    name = row.label("id") or stem_of(row.label("audio") or "") or position
    return source.unique(name, otherwise=f"{name}-{position}")


def _layout(source: DataSource, schema: Any) -> _Layout:
    import pyarrow as pa

    leaves = {field.name: field.type for outer in schema for field in outer.flatten()}
    originals = {column_name(name): name for name in leaves}
    if len(originals) < len(leaves):
        raise UserError(f"{source.path} has two columns whose names differ only in letter case.")
    binary = [name for name, own in originals.items() if leaves[own] in (pa.binary(), pa.large_binary())]
    holders = {name.removesuffix(".bytes"): name for name in binary}
    chosen = named_by_user(source).get("audio") or _audio_column(source, schema, holders)
    if chosen not in holders:
        if any(name.endswith(".array") for name in originals):
            raise UserError(
                f"{source.path} holds its audio as lists of numbers. Store it as audio files, "
                'with dataset.cast_column("audio", datasets.Audio()).'
            )
        by_role = dict(Columns.of(source, originals).by_role)
        clips = None
    else:
        by_role = dict(Columns.of(source, dict.fromkeys([*originals, chosen]), {"audio": chosen}).by_role)
        clips = originals[holders[chosen]]
        del by_role["audio"]
        if f"{chosen}.path" in originals:  # for a row that has no bytes, and for its ID
            by_role["audio"] = f"{chosen}.path"
    return _Layout({originals[name]: role for role, name in by_role.items()}, clips)


def _audio_column(source: DataSource, schema: Any, holders: dict[str, str]) -> str:
    """The column of bytes named audio, or else the only one that is not declared to be something else, as an image."""
    if "audio" in holders:
        return "audio"
    kinds = {column_name(name): each.get("_type") for name, each in _features(schema).items()}
    found = [name for name in holders if kinds.get(name) in (None, "Audio")]
    return only_column(source, "audio", found)


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    with suppress(LookupError, ValueError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _class_names(schema: Any) -> dict[str, list[Any]]:
    return {name: each["names"] for name, each in _features(schema).items() if isinstance(each.get("names"), list)}


def _values(rows: Any, column: str, class_names: list[Any] | None) -> list[Any]:
    values = rows.column(column).to_pylist()
    if not class_names:
        return values
    by_number = dict(enumerate(class_names))
    return [by_number.get(value) for value in values]


class _Parquet:
    def __init__(self, path: DataPath, stack: ExitStack) -> None:
        import pyarrow.parquet as pq

        self.path = path
        self.file = pq.ParquetFile(stack.enter_context(path.open("rb")), pre_buffer=False)
        self.schema = self.file.schema_arrow

    def parts(self, wanted: list[str], clips: str | None) -> Iterator[_Part]:
        return map_reads(self.path, partial(self._part, wanted, clips), range(self.file.num_row_groups))

    def _part(self, wanted: list[str], clips: str | None, number: int) -> _Part:
        group = self.file.metadata.row_group(number)
        chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
        read_chunks = [chunk for name, chunk in chunks.items() if name in wanted or name == clips]
        if sum(chunk.total_uncompressed_size for chunk in read_chunks) > MAX_GROUP_BYTES:
            raise UserError(
                f"{self.path}: row group {number} holds over {MAX_GROUP_BYTES >> 30} GiB. "
                "Write the file again with smaller ones, such as row_group_size=100."
            )
        held: list[AudioRef | None] = [None] * group.num_rows
        if clips and group.num_rows:
            chunk = chunks[clips]
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            size = chunk.total_compressed_size
            first = AudioRef(str(self.path), offset=start, size=size, column=clips, row_group=number)
            for row, has_bytes in enumerate(self._has_bytes(number, chunk)):
                if has_bytes:
                    held[row] = first._replace(row=row)
        return _Part(self._read(number, wanted), held)

    def _has_bytes(self, group: int, chunk: Any) -> list[bool]:
        """For each row, whether it has bytes and not just a path. The footer usually tells."""
        if chunk.statistics:
            nulls = chunk.statistics.null_count
            if nulls in (0, chunk.num_values):
                return [not nulls] * int(chunk.num_values)
        return list(self._read(group, [chunk.path_in_schema]).column(0).is_valid().to_pylist())

    def _read(self, group: int, columns: list[str]) -> Any:
        import pyarrow.parquet as pq

        with self.path.open("rb") as file:  # each thread needs its own
            reader = pq.ParquetFile(file, metadata=self.file.metadata, pre_buffer=False)
            return reader.read_row_group(group, columns, use_threads=False).flatten()


class _Arrow:
    """An Arrow file that is mapped into memory, so that the address of a clip's bytes tells where they lie in it."""

    def __init__(self, path: DataPath, stack: ExitStack) -> None:
        import pyarrow as pa

        local = stack.enter_context(local_copy(path))
        mapped = stack.enter_context(pa.memory_map(str(local)))
        self.path = path
        self.whole = mapped.read_buffer()
        stream = self.whole
        if stream[: len(_ARROW_FILE)].to_pybytes() == _ARROW_FILE:
            stream = stream[_ARROW_HEADER_BYTES:]
        self.batches = pa.ipc.open_stream(stream)
        self.schema = self.batches.schema

    def parts(self, wanted: list[str], clips: str | None) -> Iterator[_Part]:
        import pyarrow as pa

        for batch in self.batches:
            batch.validate(full=True)  # offsets in a damaged file could point anywhere
            table = pa.table(batch).flatten()
            if clips and len(batch):
                yield _Part(table, self._held(table.column(clips).chunk(0)))
            else:
                yield _Part(table, [None] * len(batch))

    def _held(self, clips: Any) -> list[AudioRef | None]:
        import pyarrow as pa

        _, offsets, data = clips.buffers()
        kind = np.int64 if clips.type == pa.large_binary() else np.int32
        edges = np.frombuffer(offsets, kind, clips.offset + len(clips) + 1)[clips.offset :].tolist()
        base = data.address - self.whole.address if edges[-1] else 0
        if not 0 <= base < self.whole.size:
            raise UserError(f"{self.path} is compressed, so its audio cannot be read in place. Write it as Parquet.")
        held: list[AudioRef | None] = [None] * len(clips)
        has_bytes = clips.is_valid().to_pylist()
        for row, (start, end) in enumerate(pairwise(edges)):
            if has_bytes[row]:
                held[row] = AudioRef(str(self.path), offset=base + start, size=end - start)
        return held


PARQUET = Format(recognises, read)
