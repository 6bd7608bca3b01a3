"""The bytes of a clip in a Parquet file. They can only be decoded with their whole row group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from asr_train.audio import block_cache
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import AudioRef

_SMALL_GROUP = 1 << 19  # bytes; decoding one again costs less than decoding its clip
_IN_ORDER = ContextVar("in_order", default=False)


class DamagedGroup(Exception):
    pass


@contextmanager
def in_order() -> Iterator[None]:
    """For a pass that reads each row group's clips together, so that only the latest group need be kept."""
    token = _IN_ORDER.set(True)
    try:
        yield
    finally:
        _IN_ORDER.reset(token)
        _latest_group.cache_clear()


def cell(ref: AudioRef) -> bytes:
    status = Path(ref.path).stat()
    group = ref.path, (status.st_mtime_ns, status.st_size), str(ref.column), ref.row_group
    if _IN_ORDER.get() or (ref.size or 0) < _SMALL_GROUP:
        edges, data = _latest_group(*group)
        return bytes(data[slice(*_span(edges, ref.row))])
    with block_cache.open_block(derive_seed(*group), partial(_as_block, group)) as file:
        # A block starts with its table of edges, whose first entry is therefore the table's own size.
        table = os.pread(file.fileno(), int.from_bytes(file.read(8), "little"), 0)
        start, end = _span(np.frombuffer(table, "<i8"), ref.row)
        return os.pread(file.fileno(), end - start, start)


def _span(edges: np.ndarray, row: int) -> tuple[int, int]:
    if row + 1 >= len(edges):
        raise DamagedGroup("the group has fewer rows")
    return int(edges[row]), int(edges[row + 1])


def _as_block(group: tuple[str, tuple[int, int], str, int]) -> list[Any]:
    edges, data = _decode(*group)
    return [(edges + edges.nbytes).astype("<i8"), data]


def _decode(path: str, stamp: tuple[int, int], column: str, group: int) -> tuple[np.ndarray, memoryview]:
    """[rows + 1]: where each clip lies in the bytes of them all."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with Path(path).open("rb") as file:
        try:
            reader = pq.ParquetFile(file, metadata=_footer(path, stamp), page_checksum_verification=True)
            values = reader.read_row_group(group, [column], use_threads=False).flatten().column(column)
            _, edges, data = values.cast(pa.large_binary()).combine_chunks().buffers()
        except (pa.ArrowException, LookupError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, and not the file's
                raise
            raise DamagedGroup(str(error).partition("\n")[0]) from error
    return np.frombuffer(edges, np.int64, len(values) + 1), memoryview(data or b"")


_latest_group = lru_cache(maxsize=1)(_decode)


@lru_cache(maxsize=64)
def _footer(path: str, stamp: tuple[int, int]) -> Any:
    import pyarrow.parquet as pq

    with Path(path).open("rb") as file:
        return pq.read_metadata(file)
