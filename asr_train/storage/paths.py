"""Paths of data on a disk or in a store, and the patterns that stand for many, such as audio_{0..99}.tar.

One reader serves a format in both places, and need not ask which it has.
"""

import errno
import io
import math
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from pathlib import Path, PurePath, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple, Protocol, Self, TypeVar
from urllib.parse import quote

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef
from asr_train.storage import block_cache, containers, pieces, stores
from asr_train.storage.prefetch import prefetched
from asr_train.storage.store_view import WHOLE_TREE, AccessRefused, StoreView
from asr_train.storage.stores import is_url, without_secrets

T = TypeVar("T")
R = TypeVar("R")

MemberFinder = Callable[[str], AudioRef | None]

_CONCURRENT_REQUESTS = 16


class Status(Protocol):
    @property
    def st_size(self) -> int: ...


class DataPath(Protocol):
    """The part of `pathlib.Path` that readers may use, and that `RemotePath` has too."""

    @property
    def name(self) -> str: ...
    @property
    def stem(self) -> str: ...
    @property
    def suffix(self) -> str: ...
    @property
    def parent(self) -> Self: ...
    @property
    def parents(self) -> Sequence[Self]: ...
    def __truediv__(self, more: str | PurePath, /) -> Self: ...
    def __lt__(self, other: Self, /) -> bool: ...
    def __hash__(self) -> int: ...
    def with_name(self, name: str, /) -> Self: ...
    def with_suffix(self, suffix: str, /) -> Self: ...
    def absolute(self) -> Self: ...
    def relative_to(self, folder: Self, /) -> PurePath: ...
    def exists(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def is_file(self) -> bool: ...
    def stat(self) -> Status: ...
    def iterdir(self) -> Iterator[Self]: ...
    def glob(self, pattern: str, /) -> Iterator[Self]: ...
    def open(self, mode: Literal["rb"], /) -> io.BufferedReader: ...


class _RemoteStatus(NamedTuple):
    st_size: int


@dataclass(frozen=True, order=True)
class RemotePath:
    """A URL as a `DataPath`. It has no `__fspath__`, so it cannot be taken for a local path by mistake."""

    root: str  # the bucket, which no relative path can leave
    key: str  # starts with a slash
    view: StoreView = field(compare=False, repr=False)

    def __str__(self) -> str:
        key = self.key.rstrip("/")
        if stores.has_folders(self.root):
            return self.root + key
        return self.root + quote(key, safe="/:@!$&'()*+,;=")

    def __truediv__(self, more: str | PurePath) -> "RemotePath":
        joined = f"{self.key}/{more}".lstrip("/")
        return RemotePath(self.root, posixpath.normpath(f"/{joined}"), self.view)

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

    def stat(self) -> Status:
        entry = self.view.entry(str(self))
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "it does not exist")
        return _RemoteStatus(entry.size)

    def iterdir(self) -> Iterator["RemotePath"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (self / name for name in self.view.listing(str(self)) if fnmatchcase(name, pattern))

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        fetch = partial(self.view.read, str(self))
        return io.BufferedReader(stores.RangeFile(fetch, self.stat().st_size))

    def blocks(self, start: int, end: int) -> Iterator[BinaryIO]:
        """The blocks that hold these bytes. They pass through the cache, from which their audio is measured next."""
        numbers = range(start // pieces.BLOCK_BYTES, math.ceil(end / pieces.BLOCK_BYTES))
        wanted: Iterator[pieces.Piece] = (pieces.block(str(self), self.view.version, number) for number in numbers)
        if len(numbers) > 1:
            wanted = prefetched(wanted, lambda piece: [piece])
        for piece in wanted:
            with self.view.require(str(self), piece.open) as block:
                yield block


def as_path(text: str, view: StoreView) -> DataPath:
    if not stores.is_url(text):
        return Path(text)
    stores.require_readable(text)
    root = stores.root_of(text)
    return RemotePath(root, "/", view) / stores.unescaped(text).removeprefix(root)


def may_be_folder(path: DataPath) -> bool:
    """Whether the path is a folder, or lies on a web server, which does not say."""
    return not stores.has_folders(str(path)) or path.is_dir()


def walk(folder: DataPath, watch: Callable[[str], None]) -> Iterator[DataPath]:
    """Every file below a folder, by name, with a folder's own files before its subfolders'.

    Hidden files are an operating system's, not the corpus's. `watch` is given each name whose stamp would show that
    the files have changed.
    """
    if isinstance(folder, RemotePath):
        watch(f"{folder}{WHOLE_TREE}")
        return _walk_store(folder)
    return _walk_disk(str(folder), watch)


def _walk_store(folder: RemotePath) -> Iterator[RemotePath]:
    files = [file.split("/") for file in folder.view.tree(str(folder))]
    for names in sorted(files, key=lambda names: (names[:-1], names[-1])):
        if not any(name.startswith(".") for name in names):
            yield folder / "/".join(names)


def _walk_disk(folder: str, watch: Callable[[str], None]) -> Iterator[Path]:
    seen = set()  # since links may form a loop
    for parent, folders, files in os.walk(folder, followlinks=True):
        watch(str(Path(parent)))
        seen.add(Path(parent).resolve())
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = sorted(name for name in visible if Path(parent, name).resolve() not in seen)
        for name in sorted(files):
            if not name.startswith("."):
                yield Path(parent, name)


@contextmanager
def local_copy(path: DataPath) -> Iterator[Path]:
    """The file on this machine's disk, for a library that must have it there. A local file stands for itself."""
    if not isinstance(path, RemotePath):
        yield Path(str(path))
        return
    with tempfile.NamedTemporaryFile(suffix=block_cache.PARTIAL, dir=block_cache.folder()) as copy:
        for block in path.blocks(0, path.stat().st_size):
            shutil.copyfileobj(block, copy)
        copy.flush()
        yield Path(copy.name)


def bytes_at(path: DataPath, start: int, size: int) -> bytes:
    """A few bytes of a file that is read at many places."""
    if not isinstance(path, RemotePath):
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)
    found = b""
    for block in path.blocks(start, min(start + size, path.stat().st_size)):
        block.seek((start + len(found)) % pieces.BLOCK_BYTES)
        found += block.read(size - len(found))
    return found


def map_reads(path: DataPath, read: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
    """The results of reading parts of a file, in order. In a store each costs a request, so several run at once."""
    if not isinstance(path, RemotePath):
        yield from map(read, parts)
        return
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        yield from pool.map(read, parts)


def tar_member_finder(path: DataPath) -> MemberFinder:
    """A function that finds a tar file's clips by name. A file in a store is not opened until a clip is read."""
    if isinstance(path, RemotePath):
        whole = AudioRef(str(path), offset=0, size=path.stat().st_size)
        return lambda name: whole._replace(member=name)
    with reading_tar(path), path.open("rb") as file:
        members = containers.tar_members(file)

    def find(name: str) -> AudioRef | None:
        span = containers.find_member(members, name)
        if span is None:
            return None
        return AudioRef(str(path), offset=span.offset, size=span.size)

    return find


@contextmanager
def reading_tar(path: DataPath) -> Iterator[None]:
    """Turns an error of `tarfile` into a message that names `path`."""
    try:
        yield
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is damaged, or is not an uncompressed tar file ({error}). "
            "Shards are read by seeking, so decompress it if it is compressed."
        ) from error


MOST_FILES = 1_000_000
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_)")


def data_files(path: str, view: StoreView | None = None) -> list[DataPath]:
    """The files or the folder that a path names. Each of them must exist."""
    view = view or StoreView()
    whole = as_path(path, view)
    bounds = _RANGE.findall(path)
    try:
        if whole.exists():
            return [whole]
    except AccessRefused:
        if not bounds:  # a pattern is seldom a file's own name
            raise
    ranges = [range(int(first), int(last) + 1) for first, last in bounds]
    widths = [len(first) for first, _ in bounds]
    count = math.prod(map(len, ranges))
    if not 0 < count <= MOST_FILES:
        raise UserError(f"{path} stands for {count:,} files, but a pattern must give from 1 to {MOST_FILES:,}.")
    start, *texts_after = _RANGE.split(path)[::3]
    files = []
    for numbers in product(*ranges):
        name = start
        for number, width, text in zip(numbers, widths, texts_after, strict=True):
            name += str(number).zfill(width) + text
        file = as_path(name, view)
        if not file.exists():
            raise _missing(name)
        files.append(file)
    return files


def exists(path: Path) -> bool:
    """Whether a local path exists or, for a pattern, its first file."""
    return path.exists() or Path(_RANGE.sub(r"\1", str(path))).exists()


def no_such_data(path: str) -> UserError:
    """The error for a path that must be on this machine, and is not."""
    if is_url(path):
        return UserError(f"This must be a local path, but {without_secrets(path)} is a URL. Download it first.")
    return UserError(f"There is no file or folder at {path}. Check the path; the working directory is {Path.cwd()}.")


def _missing(name: str) -> UserError:
    if is_url(name):
        return UserError(f"There is nothing at {name}. Check the URL, and that your credentials let you see it.")
    path = Path(name)
    if _HUB_NAME.fullmatch(name) and not path.parent.exists() and not path.suffix[1:].isalpha():
        return UserError(f"{no_such_data(name)} For the data set on Hugging Face, write hf://datasets/{name}.")
    return no_such_data(name)
