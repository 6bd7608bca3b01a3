"""A Parquet or Arrow file, as Hugging Face's `datasets` writes them. Audio within it is read in place."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.remote_path import as_remote, local_copy
from asr_train.data.formats.roles import Columns, utterance_of
from asr_train.data.formats.source import Source
from asr_train.data.formats.text_files import MAX_LINE_CHARACTERS, Record, column_name

MAX_GROUP_BYTES = 1 << 31  # of the columns that are read, since a row group is decoded at once
_REMOTE_THREADS = 16
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"

Part = tuple[Any, list[AudioRef | None]]  # some rows of the wanted columns, and the audio that the file holds for each


def is_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def recognises(source: Source) -> bool:
    return is_table(source.path)


def read(source: Source) -> Iterator[Utterance]:
    import pyarrow as pa

    try:
        with source.path.open("rb") as file:
            kind = _Parquet if file.read(4) == _PARQUET else _Arrow
        with ExitStack() as stack:
            yield from _utterances(source, kind(source.path, stack))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{source.path} cannot be read as Parquet or Arrow: {cause}. Fetch or write it again."
        ) from error


def _utterances(source: Source, table: "_Parquet | _Arrow") -> Iterator[Utterance]:
    columns, clips, originals = _columns(source, table.schema)
    wanted = {originals[name]: role for role, name in columns.by_role.items()}
    class_names = _class_names(table.schema)
    numbers = count(1)
    for part, held in table.parts(list(wanted), None if source.options.text_only else clips):
        values = {role: _values(part, name, class_names.get(name)) for name, role in wanted.items()}
        for place, audio in enumerate(held):
            row = Record({role: each[place] for role, each in values.items()}, source.path, f"row {next(numbers)}")
            if len(row.text("text") or "") > MAX_LINE_CHARACTERS:
                raise row.error(f"the text is longer than {MAX_LINE_CHARACTERS:,} characters")
            if audio:  # its times say where it was cut from, so they select a part of it only if the user names them
                row.values |= {role: None for role in ("start", "end") if role not in (source.options.columns or ())}
            if source.options.text_only and (clips or "audio" not in values):
                audio = AudioRef("")
            if clips or audio:  # some data sets give every reading of a sentence the same ID
                position = f"{source.path.stem}-{str(row.line).removeprefix('row ')}"
                name = row.label("id") or PurePosixPath((row.label("audio") or "").replace("\\", "/")).stem or position
                row.values["id"] = source.unique(name, otherwise=f"{name}-{position}")
            yield utterance_of(source, row, audio)


def _columns(source: Source, schema: Any) -> tuple[Columns, str | None, dict[str, str]]:
    """Also the column of the audio's bytes, if there is one, and each column's own name by ours."""
    import pyarrow as pa

    leaves = {field.name: field.type for outer in schema for field in outer.flatten()}
    originals = {column_name(name): name for name in leaves}
    if len(originals) < len(leaves):
        raise UserError(f"{source.path} has two columns whose names differ only in letter case.")
    binary = [name for name, own in originals.items() if leaves[own] in (pa.binary(), pa.large_binary())]
    holders = {name.removesuffix(".bytes"): name for name in binary}
    named = {role: column_name(name) for role, name in (source.options.columns or {}).items()}
    chosen = named.get("audio") or ("audio" if "audio" in holders else _audio_feature(source, schema, holders))
    if chosen not in holders:
        if any(name.endswith(".array") for name in originals):
            raise UserError(
                f"{source.path} holds its audio as lists of numbers. Store it as audio files, "
                'with dataset.cast_column("audio", datasets.Audio()).'
            )
        return Columns.of(source, originals), None, originals
    by_role = Columns.of(source, dict.fromkeys([*originals, chosen]), {"audio": chosen}).by_role
    paths = {"audio": f"{chosen}.path"} if f"{chosen}.path" in originals else {}
    others = {role: name for role, name in by_role.items() if role != "audio"}
    return Columns(others | paths), originals[holders[chosen]], originals


def _audio_feature(source: Source, schema: Any, holders: dict[str, str]) -> str:
    """The one column of bytes that is not declared to be something else, such as an image."""
    kinds = {column_name(name): each.get("_type") for name, each in _features(schema).items()}
    found = [name for name in holders if kinds.get(name) in (None, "Audio")]
    if len(found) > 1:
        raise UserError(
            f"In {source.path}, the audio could be in {' or in '.join(found)}. "
            "Choose with data.columns={audio:NAME} in training, or --columns audio=NAME."
        )
    if found:
        return found[0]
    return ""


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    with suppress(LookupError, ValueError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _class_names(schema: Any) -> dict[str, list[Any]]:
    return {name: each["names"] for name, each in _features(schema).items() if isinstance(each.get("names"), list)}


def _values(part: Any, column: str, class_names: list[Any] | None) -> list[Any]:
    values = part.column(column).to_pylist()
    if class_names:
        return list(map(dict(enumerate(class_names)).get, values))
    return values


class _Parquet:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        import pyarrow.parquet as pq

        self.path = path
        self.file = pq.ParquetFile(stack.enter_context(path.open("rb")), pre_buffer=False)
        self.schema = self.file.schema_arrow
        self.pool = stack.enter_context(ThreadPoolExecutor(_REMOTE_THREADS))

    def parts(self, wanted: list[str], clips: str | None) -> Iterator[Part]:
        """In a store, each row group costs a request."""
        numbers = range(self.file.num_row_groups)
        return (self.pool.map if as_remote(self.path) else map)(partial(self._part, wanted, clips), numbers)

    def _part(self, wanted: list[str], clips: str | None, number: int) -> Part:
        group = self.file.metadata.row_group(number)
        chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
        if sum(chunks[name].total_uncompressed_size for name in (*wanted, clips) if name in chunks) > MAX_GROUP_BYTES:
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
            held = [first._replace(row=row) if has else None for row, has in enumerate(self._held(number, chunk))]
        return self._read(number, wanted), held

    def _held(self, group: int, chunk: Any) -> list[bool]:
        """For each row, whether it has bytes and not just a path. The footer usually tells."""
        nulls = chunk.statistics.null_count if chunk.statistics else None
        if nulls in (0, chunk.num_values):
            return [not nulls] * int(chunk.num_values)
        return list(self._read(group, [chunk.path_in_schema]).column(0).is_valid().to_pylist())

    def _read(self, group: int, columns: list[str]) -> Any:
        import pyarrow.parquet as pq

        with self.path.open("rb") as file:  # each thread needs its own
            reader = pq.ParquetFile(file, metadata=self.file.metadata, pre_buffer=False)
            return reader.read_row_group(group, columns, use_threads=False).flatten()


class _Arrow:
    """It is mapped into memory, so the address of a clip's bytes tells where they lie in the file."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        import pyarrow as pa

        mapped = stack.enter_context(pa.memory_map(str(stack.enter_context(local_copy(path)))))
        self.path = path
        self.whole = mapped.read_buffer()
        has_header = self.whole[:6].to_pybytes() == _ARROW_FILE  # such a file holds a stream after 8 bytes
        self.batches = pa.ipc.open_stream(self.whole[8 * has_header :])
        self.schema = self.batches.schema

    def parts(self, wanted: list[str], clips: str | None) -> Iterator[Part]:
        import pyarrow as pa

        for batch in self.batches:
            batch.validate(full=True)  # offsets in a damaged file could point anywhere
            table = pa.table(batch).flatten()
            yield table, self._held(table.column(clips).chunk(0)) if clips and len(batch) else [None] * len(batch)

    def _held(self, clips: Any) -> list[AudioRef | None]:
        import pyarrow as pa

        _, offsets, data = clips.buffers()
        kind = np.int64 if clips.type == pa.large_binary() else np.int32
        edges = np.frombuffer(offsets, kind, clips.offset + len(clips) + 1)[clips.offset :].tolist()
        base = data.address - self.whole.address if edges[-1] else 0
        if not 0 <= base < self.whole.size:
            raise UserError(f"{self.path} is compressed, so its audio cannot be read in place. Write it as Parquet.")
        spans = zip(edges, edges[1:], clips.is_valid().to_pylist(), strict=False)
        return [
            AudioRef(str(self.path), offset=base + start, size=end - start) if has else None
            for start, end, has in spans
        ]
