"""Finds a clip's bytes within a file of many clips: a member of a tar file, or a cell of a Parquet file."""

import os
import re
import struct
import tarfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from asr_train.core.utterance import AudioRef
from asr_train.storage import stores
from asr_train.storage.files import file_stamp

_LATER_SEGMENT = re.compile(r"-sub\d+(?=(?:\.\w+)?$)")  # NeMo's mark for a member that an earlier row names too
_NOT_AUDIO = ("json", "nodata", "nometa")  # what a Shar keeps beside a clip, or in its place
_SMALL_GROUP = 1 << 19  # bytes; decoding one again costs less than decoding its clip
_IN_ORDER = ContextVar("in_order", default=False)


class NotInTar(Exception):
    """A tar file does not yield the member that a manifest names."""


class DamagedGroup(Exception):
    """A Parquet row group cannot be decoded, or lacks the row."""


class ByteSpan(NamedTuple):
    offset: int
    size: int


def tar_members(file: BinaryIO) -> dict[str, ByteSpan]:
    """Where each member lies, by its name with and without its suffix. Raises tarfile.TarError."""
    by_name = {}
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.isfile():
                by_name[member.name.removeprefix("./")] = ByteSpan(member.offset_data, member.size)
    by_stem = {}
    for name, span in by_name.items():
        stem, _, suffix = name.rpartition(".")
        if suffix not in _NOT_AUDIO:
            by_stem[stem] = span
    return by_stem | by_name


def find_member(members: Mapping[str, ByteSpan], name: str) -> ByteSpan | None:
    return members.get(name) or members.get(_LATER_SEGMENT.sub("", name))


class ParquetVersion(NamedTuple):
    """A Parquet file as it is at one time, so that nothing that was cached of it outlives a change."""

    path: str
    is_remote: bool
    version: int


class RowGroup(NamedTuple):
    """One column of a Parquet row group. A cell can only be decoded with all of it."""

    file: ParquetVersion
    column: str
    number: int

    @staticmethod
    def of(ref: AudioRef) -> "RowGroup":
        file = ParquetVersion(ref.path, bool(ref.remote), file_version(ref))
        return RowGroup(file, str(ref.column), ref.row_group)


def file_version(ref: AudioRef) -> int:
    """A number that changes when the clip's file may have changed."""
    return ref.remote or file_stamp(ref.path)


@contextmanager
def in_order() -> Iterator[None]:
    """Declares a pass that reads each row group's clips together, so that only the latest local group is kept."""
    token = _IN_ORDER.set(True)
    try:
        yield
    finally:
        _IN_ORDER.reset(token)
        _latest_group.cache_clear()


def is_worth_caching(ref: AudioRef) -> bool:
    """Whether the clip's row group should be kept in the block cache."""
    if ref.remote:
        return True
    return not _IN_ORDER.get() and (ref.size or 0) >= _SMALL_GROUP


def cell(ref: AudioRef) -> bytes:
    edges, data = _latest_group(RowGroup.of(ref))
    span = _cell_span(edges, ref.row)
    return bytes(data[span.offset : span.offset + span.size])


def as_block(group: RowGroup) -> list[Any]:
    """A row group's parts for the block cache: a table of edges, whose first entry is its own size, and the cells."""
    edges, data = _decode(group)
    return [(edges + edges.nbytes).astype("<i8"), data]


def cell_in_block(block: BinaryIO, row: int) -> bytes:
    table_size = int.from_bytes(block.read(8), "little")
    table = os.pread(block.fileno(), table_size, 0)
    span = _cell_span(np.frombuffer(table, "<i8"), row)
    return os.pread(block.fileno(), span.size, span.offset)


def _cell_span(edges: np.ndarray, row: int) -> ByteSpan:
    if row + 1 >= len(edges):
        raise DamagedGroup("the group has fewer rows")
    return ByteSpan(int(edges[row]), int(edges[row + 1] - edges[row]))


def _decode(group: RowGroup) -> tuple[np.ndarray, memoryview]:
    """The edges between the cells, [rows + 1], and the bytes of them all."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _open(group.file) as file:
        try:
            reader = pq.ParquetFile(
                file, metadata=_footer(group.file), pre_buffer=False, page_checksum_verification=True
            )
            table = reader.read_row_group(group.number, [group.column], use_threads=False)
            values = table.flatten().column(group.column)
            if pa.types.is_nested(values.type):
                values = pa.chunked_array([_as_wav_files(reader, group, values)], pa.large_binary())
            _, edges, data = values.cast(pa.large_binary()).combine_chunks().buffers()
        except (pa.ArrowException, LookupError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, and not the file's
                raise
            raise DamagedGroup(str(error).partition("\n")[0]) from error
    return np.frombuffer(edges, np.int64, len(values) + 1), memoryview(data or b"")


def rate_column(column: str, names: Collection[str]) -> str | None:
    """The column that has the sample rates for one with lists of samples."""
    candidates = (f"{column.removesuffix('.array')}.sampling_rate", "sampling_rate", "sample_rate", "sr")
    return next((name for name in candidates if name in names), None)


def _as_wav_files(reader: Any, group: RowGroup, lists: Any) -> list[bytes]:
    """Each list of samples as a file. Whole numbers keep their scale, which the reader of audio then finds."""
    column = rate_column(group.column, [field.name for outer in reader.schema_arrow for field in outer.flatten()])
    rates = reader.read_row_group(group.number, [column], use_threads=False).flatten().column(column).to_pylist()
    files = []
    for samples, rate in zip(lists, rates, strict=True):
        file = b""
        if samples.is_valid and isinstance(rate, int | float) and 0 < rate < 2**24:  # or it is reported as unreadable
            floats = samples.values.to_numpy(zero_copy_only=False).astype(np.float32)
            file = _wav_header(len(floats), int(rate)) + floats.tobytes()
        files.append(file)
    return files


def _wav_header(samples: int, rate: int) -> bytes:
    """For mono floats. libsndfile's own has the time of writing in it, which would change the clip's hash."""
    size = 4 * samples
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    return struct.pack("<4sI4s", b"RIFF", 36 + size, b"WAVE") + form + struct.pack("<4sI", b"data", size)


_latest_group = lru_cache(maxsize=1)(_decode)


def _open(file: ParquetVersion) -> Any:
    if file.is_remote:
        return stores.RangeFile(partial(stores.read, file.path), _remote_size(file))
    return Path(file.path).open("rb")


@lru_cache(maxsize=64)
def _remote_size(file: ParquetVersion) -> int:
    return stores.entry(file.path).size


@lru_cache(maxsize=64)
def _footer(file: ParquetVersion) -> Any:
    import pyarrow.parquet as pq

    with _open(file) as opened:
        return pq.read_metadata(opened)
