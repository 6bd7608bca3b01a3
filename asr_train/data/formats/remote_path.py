"""A URL that stands in for a `Path`, so that one reader serves a format on a disk and in a store."""

import io
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import BinaryIO, cast
from urllib.parse import quote

from asr_train.data.formats.store_view import StoreView
from asr_train.storage import block_cache, pieces, stores
from asr_train.storage.prefetch import prefetched


@dataclass(frozen=True, order=True)
class RemotePath:
    """It has no `__fspath__`, so it cannot be taken for a local path by mistake."""

    root: str  # the bucket, which no relative path can leave
    key: str  # starts with a slash
    view: StoreView = field(compare=False, repr=False)

    def __str__(self) -> str:
        key = self.key.rstrip("/")
        return self.root + (key if stores.has_folders(self.root) else quote(key, safe="/:@!$&'()*+,;="))

    def __truediv__(self, more: str | PurePosixPath) -> "RemotePath":
        return RemotePath(self.root, posixpath.normpath("/" + f"{self.key}/{more}".lstrip("/")), self.view)

    @property
    def parent(self) -> "RemotePath":
        return self / ".."

    @property
    def parents(self) -> list["RemotePath"]:
        return [replace(self, key=str(key)) for key in PurePosixPath(self.key).parents]

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def absolute(self) -> "RemotePath":
        return self

    def relative_to(self, folder: "RemotePath") -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(folder.key)

    def exists(self) -> bool:
        return self.view.entry(str(self)) is not None

    def is_dir(self) -> bool:
        entry = self.view.entry(str(self))
        return entry is not None and entry.is_folder

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def stat(self) -> SimpleNamespace:
        entry = self.view.entry(str(self))
        if entry is None:
            raise FileNotFoundError(2, "it does not exist")
        return SimpleNamespace(st_size=entry.size)

    def iterdir(self) -> Iterator["RemotePath"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (self / name for name in self.view.listing(str(self)) if fnmatchcase(name, pattern))

    def tree(self) -> Iterator["RemotePath"]:
        """The files that are not hidden, in the order of a walk: a folder's own come before its subfolders'."""
        paths = sorted((path.split("/") for path in self.view.tree(str(self))), key=lambda each: (each[:-1], each[-1]))
        return (self / "/".join(names) for names in paths if not any(name.startswith(".") for name in names))

    def open(self, mode: str) -> BinaryIO:
        assert mode == "rb"
        return io.BufferedReader(stores.RangeFile(partial(self.view.read, str(self)), self.stat().st_size))

    def blocks(self, start: int, end: int) -> Iterator[BinaryIO]:
        """Those that hold these bytes, through the cache, from which their audio is measured next."""
        numbers = range(start // pieces.BLOCK_BYTES, -(-end // pieces.BLOCK_BYTES))
        wanted = (pieces.block(str(self), self.view.version, number) for number in numbers)
        for piece in prefetched(wanted, lambda each: [each] * (len(numbers) > 1)):
            with self.view.require(str(self), piece.open) as block:
                yield block


def as_path(text: str, view: StoreView) -> Path:
    if not stores.is_url(text):
        return Path(text)
    stores.require_readable(text)
    root = stores.root_of(text)
    return cast(Path, RemotePath(root, "/", view) / stores.unescaped(text).removeprefix(root))


def as_remote(path: Path | None) -> RemotePath | None:
    found = cast(object, path)
    if isinstance(found, RemotePath):
        return found
    return None


@contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """For a format that can only be listed by reading all of it. A local file stands for itself."""
    remote = as_remote(path)
    if remote is None:
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=block_cache.PARTIAL, dir=block_cache.folder()) as copy:
        for block in remote.blocks(0, remote.stat().st_size):
            shutil.copyfileobj(block, copy)
        copy.flush()
        yield Path(copy.name)


def bytes_at(path: Path, start: int, size: int) -> bytes:
    """For reading a few bytes at many places of a file."""
    remote = as_remote(path)
    if remote is None:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)
    found = b""
    for block in remote.blocks(start, min(start + size, remote.stat().st_size)):
        block.seek((start + len(found)) % pieces.BLOCK_BYTES)
        found += block.read(size - len(found))
    return found
