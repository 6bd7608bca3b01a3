"""What must be fetched or decoded at once to get a clip's bytes. Such a piece is kept in the block cache.

It is a Parquet row group, a whole file, an aligned block of a file of many clips, or just the clip.
"""

import io
import os
import tarfile
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import AudioRef
from asr_train.storage import block_cache, parquet_cells, stores, tar_members
from asr_train.storage.files import file_stamp

BLOCK_BYTES = stores.LARGEST_READ
_USUAL_FILE_BYTES = 1 << 20


class NotInTar(Exception):
    pass


class Piece(NamedTuple):
    key: int
    size: int  # roughly
    fill: Callable[[], Iterable[Any]]
    start: int = 0  # within its file

    def open(self) -> BinaryIO:
        return block_cache.open_block(self.key, self.fill)


def piece_of(ref: AudioRef, with_neighbours: bool = False) -> Piece | None:
    """None if the clip is read straight from the disk. `with_neighbours`: the clips around it will be wanted too."""
    if ref.column and parquet_cells.is_worth_caching(ref):
        group = parquet_cells.Group.of(ref)
        return Piece(derive_seed(*group), ref.size or 0, partial(parquet_cells.as_block, group))
    if not ref.remote:
        return None
    number = _block_number(ref)
    if number is not None:
        around = block(ref.path, ref.remote, number)
        if with_neighbours or block_cache.has(around.key):
            return around
    return _range(ref.path, ref.remote, ref.offset or 0, ref.size)


def block(url: str, version: int, number: int) -> Piece:
    return _range(url, version, number * BLOCK_BYTES, BLOCK_BYTES)


def block_id(ref: AudioRef) -> int:
    """Names the remote piece that a clip may share with others, or is 0. It is negative if it cannot be had alone."""
    if not ref.remote:
        return 0
    number = _block_number(ref)
    if number is not None:
        return derive_seed(ref.path, number)
    is_part = ref.column or ref.member or ref.duration is not None
    if is_part:
        return -derive_seed(ref.path, ref.offset)
    return 0


def open_recording(ref: AudioRef) -> BinaryIO:
    """The whole recording that `ref` lies in. Raises OSError, DamagedGroup or NotInTar."""
    piece = piece_of(ref)
    if ref.column and not piece:
        return io.BytesIO(parquet_cells.cell(ref))
    file = piece.open() if piece else Path(ref.path).open("rb", buffering=0)  # noqa: SIM115 - libsndfile shares its position
    if ref.offset is None and not ref.column:
        return file
    with file:
        if ref.column:
            return io.BytesIO(parquet_cells.cell_in_block(file, ref.row))
        offset, size = _member(ref) if ref.member else (ref.offset or 0, ref.size)
        file.seek(offset - (piece.start if piece else 0))
        return io.BytesIO(file.read(min(size or 0, os.fstat(file.fileno()).st_size)))


def _range(url: str, version: int, start: int, size: int | None) -> Piece:
    fill = partial(stores.stream, url, start, size)
    return Piece(derive_seed(url, version, start, size), size or _USUAL_FILE_BYTES, fill, start)


def _block_number(ref: AudioRef) -> int | None:
    """None unless the clip's place is known, and lies within one block."""
    if ref.offset is None or ref.column or ref.member:
        return None
    number, place = divmod(ref.offset, BLOCK_BYTES)
    if place + (ref.size or 0) <= BLOCK_BYTES:
        return number
    return None


def _member(ref: AudioRef) -> tar_members.Span:
    tar = AudioRef(ref.path, offset=0, size=ref.size, remote=ref.remote, member="*")
    span = tar_members.find(_members(tar, ref.remote or file_stamp(ref.path)), str(ref.member))
    if span:
        return span
    raise NotInTar("the tar file has no such member")


@lru_cache(maxsize=256)
def _members(tar: AudioRef, version: int) -> dict[str, tar_members.Span]:
    piece = piece_of(tar)
    with piece.open() if piece else Path(tar.path).open("rb") as file:
        try:
            return tar_members.table(file)
        except tarfile.TarError as error:
            raise NotInTar(f"the tar file is damaged or compressed ({error})") from error
