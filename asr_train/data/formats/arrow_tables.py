"""A Parquet or Arrow file, as Hugging Face's `datasets` writes them. Audio within it is read in place."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.roles import Layout, named_by_user, only_column, require_named
from asr_train.data.formats.rows import RowReader
from asr_train.data.formats.source import DataSource, Format, stem_of
from asr_train.data.formats.text_files import MAX_LINE_CHARACTERS, Record, column_name
from asr_train.storage.containers import rate_column
from asr_train.storage.paths import DataPath, local_copy, map_reads

MAX_GROUP_BYTES = 1 << 31  # of the columns that are read, since a row group is decoded at once
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARROW_HEADER_BYTES = 8  # after which an Arrow file holds a stream
_NAMES_OF_SAMPLES = ("audio", "array", "audio_array", "speech", "samples", "waveform", "wav")
_HELD = " held"  # in a row: the audio that the file itself holds. No column's name has a space.
_ANY = Layout()


class _Part(NamedTuple):
    rows: Any  # a pyarrow table of the wanted columns
    audio: list[AudioRef | None]  # what the file itself holds for each row


def is_table(path: DataPath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read(source: DataSource, layout: Layout = _ANY) -> Iterator[Utterance]:
    import pyarrow as pa

    try:
        with source.path.open("rb") as file:
            is_parquet = file.read(4) == _PARQUET
        with ExitStack() as stack:
            kind = _Parquet if is_parquet else _Arrow
            yield from _utterances(source, kind(source.path, stack), layout)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{source.path} cannot be read as Parquet or Arrow: {cause}. Fetch or write it again."
        ) from error


def _utterances(source: DataSource, table: "_Parquet | _Arrow", layout: Layout) -> Iterator[Utterance]:
    cells, clips = _wanted(source, table.schema)
    text_only = source.options.text_only
    if clips:
        holder = column_name(clips).removesuffix(".bytes").removesuffix(".array")
        layout = Layout({"audio": tuple(own for own in cells.values() if own == f"{holder}.path")}, is_cut=True)
        of_cells = {role: name for role, name in (source.options.columns or {}).items() if role != "audio"}
        source = DataSource(source.path, replace(source.options, columns=of_cells), source.dependencies)
    layout = replace(layout, own=(_HELD,))
    reader = RowReader(source, layout)

    def rows() -> Iterator[Record]:
        class_names = _class_names(table.schema)
        numbers = count(1)
        for part in table.parts(list(cells), None if text_only else clips):
            values = {name: _values(part.rows, own, class_names.get(own)) for own, name in cells.items()}
            for place, audio in enumerate(part.audio):
                row = {name: each[place] for name, each in values.items()}
                row[_HELD] = AudioRef("") if text_only and clips else audio
                yield Record(row, source.path, f"row {next(numbers)}")

    of_files = RowReader(source, replace(layout, is_cut=False))
    for row in reader.of_one_split(rows):
        utterance = _utterance(reader if row.values[_HELD] else of_files, row, has_clips=bool(clips))
        if len(utterance.text or "") > MAX_LINE_CHARACTERS:
            raise row.error(f"the text is longer than {MAX_LINE_CHARACTERS:,} characters")
        yield utterance


def _utterance(reader: RowReader, row: Record, has_clips: bool) -> Utterance:
    """Some data sets have no IDs, and some give every reading of a sentence the same."""
    if not has_clips:
        return reader.utterance(row)
    position = f"{row.path.stem}-{str(row.line).removeprefix('row ')}"
    written = row.label(reader.columns(row).by_role["audio"]) or ""
    utterance = reader.utterance(row, row.values[_HELD], stem_of(written) or position)
    return utterance._replace(id=reader.source.unique(utterance.id, otherwise=f"{utterance.id}-{position}"))


def _wanted(source: DataSource, schema: Any) -> tuple[dict[str, str], str | None]:
    """Our name for each column of plain cells, and the column of the audio's bytes or samples, if there is one."""
    import pyarrow as pa

    leaves = {field.name: field.type for outer in schema for field in outer.flatten()}
    originals = {column_name(name): name for name in leaves}
    if len(originals) < len(leaves):
        raise UserError(f"{source.path} has two columns whose names differ only in letter case.")
    holders = {}
    cells = {}
    for name, own in originals.items():
        kind = leaves[own]
        if kind in (pa.binary(), pa.large_binary()) or _holds_samples(name, kind):
            holders[name.removesuffix(".bytes").removesuffix(".array")] = own
        elif not pa.types.is_nested(kind):
            cells[own] = name
    named = named_by_user(source).get("audio")
    chosen = named or _audio_column(source, schema, holders)
    if named and named not in holders:
        require_named(source, originals)
    clips = holders.get(chosen)
    if clips and pa.types.is_nested(leaves[clips]) and rate_column(clips, leaves) is None:
        raise UserError(f"{source.path} has lists of samples in '{clips}', but no column sampling_rate. Add one.")
    unread = [name for name, own in originals.items() if own not in cells and own != clips]
    if unread:
        source.note(f"Columns of lists or bytes are not kept: {some(unread)}.", logging.INFO)
    return cells, clips


def _holds_samples(name: str, kind: Any) -> bool:
    import pyarrow as pa

    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    is_of_numbers = is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))
    return bool(is_of_numbers) and (name.endswith(".array") or name in _NAMES_OF_SAMPLES)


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
    import pyarrow as pa

    cells = rows.column(column)
    if pa.types.is_duration(cells.type):
        return [each if each is None else each.total_seconds() for each in cells.to_pylist()]
    if pa.types.is_temporal(cells.type) or pa.types.is_decimal(cells.type):  # which JSON cannot hold
        cells = cells.cast(pa.string())
    values = cells.to_pylist()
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
        all_chunks = map(group.column, range(group.num_columns))
        chunks = {chunk.path_in_schema.partition(".list.")[0]: chunk for chunk in all_chunks}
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
        if ".list." in chunk.path_in_schema:
            return [True] * int(self.file.metadata.row_group(group).num_rows)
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
        self.stream = stream
        self.schema = pa.ipc.open_stream(stream).schema

    def parts(self, wanted: list[str], clips: str | None) -> Iterator[_Part]:
        import pyarrow as pa

        for batch in pa.ipc.open_stream(self.stream):
            batch.validate(full=True)  # offsets in a damaged file could point anywhere
            table = pa.table(batch).flatten()
            if clips and len(batch):
                yield _Part(table, self._held(table.column(clips).chunk(0)))
            else:
                yield _Part(table, [None] * len(batch))

    def _held(self, clips: Any) -> list[AudioRef | None]:
        import pyarrow as pa

        if pa.types.is_nested(clips.type):
            raise UserError(f"{self.path} holds its audio as lists of numbers. Write it as Parquet, with to_parquet().")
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


PARQUET = Format(lambda source: is_table(source.path), read)
