"""The bytes of a clip in a Parquet file. They can only be decoded with their whole row group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from asr_train.core.utterance import AudioRef
from asr_train.storage import stores
from asr_train.storage.files import file_stamp

_SMALL_GROUP = 1 << 19  # bytes; decoding one again costs less than decoding its clip
_IN_ORDER = ContextVar("in_order", default=False)


class DamagedGroup(Exception):
    pass


class File(NamedTuple):
    path: str
    is_remote: bool
    version: int


class Group(NamedTuple):
    file: File
    column: str
    number: int

    @staticmethod
    def of(ref: AudioRef) -> "Group":
        file = File(ref.path, bool(ref.remote), ref.remote or file_stamp(ref.path))
        return Group(file, str(ref.column), ref.row_group)


@contextmanager
def in_order() -> Iterator[None]:
    """For a pass that reads each row group's clips together, so that only the latest local group need be kept."""
    token = _IN_ORDER.set(True)
    try:
        yield
    finally:
        _IN_ORDER.reset(token)
        _latest_group.cache_clear()


def is_worth_caching(ref: AudioRef) -> bool:
    return bool(ref.remote) or not (_IN_ORDER.get() or (ref.size or 0) < _SMALL_GROUP)


def cell(ref: AudioRef) -> bytes:
    edges, data = _latest_group(Group.of(ref))
    return bytes(data[slice(*_span(edges, ref.row))])


def as_block(group: Group) -> list[Any]:
    """A block starts with its table of edges, whose first entry is therefore the table's own size."""
    edges, data = _decode(group)
    return [(edges + edges.nbytes).astype("<i8"), data]


def cell_in_block(block: BinaryIO, row: int) -> bytes:
    table = os.pread(block.fileno(), int.from_bytes(block.read(8), "little"), 0)
    start, end = _span(np.frombuffer(table, "<i8"), row)
    return os.pread(block.fileno(), end - start, start)


def _span(edges: np.ndarray, row: int) -> tuple[int, int]:
    if row + 1 >= len(edges):
        raise DamagedGroup("the group has fewer rows")
    return int(edges[row]), int(edges[row + 1])


def _decode(group: Group) -> tuple[np.ndarray, memoryview]:
    """[rows + 1]: where each clip lies in the bytes of them all."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _open(group.file) as file:
        try:
            reader = pq.ParquetFile(
                file, metadata=_footer(group.file), pre_buffer=False, page_checksum_verification=True
            )
            table = reader.read_row_group(group.number, [group.column], use_threads=False)
            values = table.flatten().column(group.column)
            _, edges, data = values.cast(pa.large_binary()).combine_chunks().buffers()
        except (pa.ArrowException, LookupError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, and not the file's
                raise
            raise DamagedGroup(str(error).partition("\n")[0]) from error
    return np.frombuffer(edges, np.int64, len(values) + 1), memoryview(data or b"")


_latest_group = lru_cache(maxsize=1)(_decode)


def _open(file: File) -> Any:
    if file.is_remote:
        return stores.RangeFile(partial(stores.read, file.path), _remote_size(file))
    return Path(file.path).open("rb")


@lru_cache(maxsize=64)
def _remote_size(file: File) -> int:
    return stores.entry(file.path).size


@lru_cache(maxsize=64)
def _footer(file: File) -> Any:
    import pyarrow.parquet as pq

    with _open(file) as opened:
        return pq.read_metadata(opened)
