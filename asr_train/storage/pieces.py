"""What must be fetched or decoded at once to get a clip's bytes. Such a piece is kept in the block cache.

It is a Parquet row group, a whole file, an aligned block of a file of many clips, or just the clip.
"""

import io
import os
import tarfile
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import AudioRef
from asr_train.storage import block_cache, containers, stores
from asr_train.storage.containers import ByteSpan, NotInTar

BLOCK_BYTES = stores.LARGEST_READ
_USUAL_FILE_BYTES = 1 << 20
_QUIET_SECONDS = 2  # for which a file must have stayed as it is, before it counts as whole


class Piece(NamedTuple):
    key: int
    size: int  # roughly
    fill: Callable[[], Iterable[Any]]
    start: int = 0  # within its file

    def open(self) -> BinaryIO:
        return block_cache.open_block(self.key, self.fill)


def piece_of(ref: AudioRef, with_neighbours: bool = False) -> Piece | None:
    """The piece that holds a clip, or None if the clip is read straight from the disk.

    `with_neighbours` says that the clips around it will be wanted too.
    """
    if ref.column and containers.is_worth_caching(ref):
        group = containers.RowGroup.of(ref)
        return Piece(derive_seed(*group), ref.size or 0, partial(containers.as_block, group))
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
    """A number for the remote piece that a clip may share with others, or 0. Negative if it cannot be had alone."""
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
    if ref.column:
        return io.BytesIO(_cell(ref, piece))
    file = _open_file(ref, piece)
    if ref.offset is None:
        return file
    with file:
        span = ByteSpan(ref.offset, ref.size or 0)
        if ref.member:
            span = _member(ref)
        start = piece.start if piece else 0
        file.seek(span.offset - start)
        size = min(span.size, os.fstat(file.fileno()).st_size)  # a manifest may state any size
        return io.BytesIO(file.read(size))


def is_being_written(ref: AudioRef) -> bool:
    """Whether the clip's file is empty or has just changed. A store shows only whole files. Raises OSError."""
    if ref.remote:
        return False
    status = Path(ref.path).stat()
    return not status.st_size or abs(time.time() - status.st_ctime) < _QUIET_SECONDS


def _open_file(ref: AudioRef, piece: Piece | None) -> BinaryIO:
    if piece:
        return piece.open()
    return Path(ref.path).open("rb", buffering=0)  # unbuffered, since libsndfile shares its position


def _cell(ref: AudioRef, piece: Piece | None) -> bytes:
    if piece is None:
        return containers.cell(ref)
    with piece.open() as file:
        return containers.cell_in_block(file, ref.row)


def _range(url: str, version: int, start: int, size: int | None) -> Piece:
    fill = partial(stores.stream, url, start, size)
    return Piece(derive_seed(url, version, start, size), size or _USUAL_FILE_BYTES, fill, start)


def _block_number(ref: AudioRef) -> int | None:
    """The block that holds the whole clip, if there is one and the clip's place is known."""
    if ref.offset is None or ref.column or ref.member:
        return None
    number, place = divmod(ref.offset, BLOCK_BYTES)
    if place + (ref.size or 0) <= BLOCK_BYTES:
        return number
    return None


def _member(ref: AudioRef) -> ByteSpan:
    tar = AudioRef(ref.path, offset=0, size=ref.size, remote=ref.remote, member="*")
    members = _members(tar, containers.file_version(ref))
    span = containers.find_member(members, str(ref.member))
    if span is None:
        raise NotInTar("the tar file has no such member")
    return span


@lru_cache(maxsize=256)
def _members(tar: AudioRef, version: int) -> dict[str, ByteSpan]:
    with _open_file(tar, piece_of(tar)) as file:
        try:
            return containers.tar_members(file)
        except tarfile.TarError as error:
            raise NotInTar(f"the tar file is damaged or compressed ({error})") from error
