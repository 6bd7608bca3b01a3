"""A folder of bounded size on this machine's own disk, in which all processes share blocks that are costly to get."""

import atexit
import errno
import fcntl
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from asr_train.core.errors import UserError

FOLDER_VARIABLE = "ASR_TRAIN_AUDIO_CACHE"
SIZE_VARIABLE = "ASR_TRAIN_AUDIO_CACHE_GB"
PARTIAL = ".partial"
_DEFAULT_GB = 10
_FULL_AFTER_EVICTING = 0.9  # so that the folder is not listed again for each new block
_POLL_SECONDS = 0.005
_ABANDONED_SECONDS = 3600
# One file holds all locks, each on a byte of its own. The bytes after these two stand for blocks.
_USERS = 0
_COUNTER = 1
_FIRST_BLOCK = 2

# Both are by process, so that a forked one starts afresh. Closing any descriptor of a file would end all its locks.
_lock_files: dict[tuple[int, Path], int] = {}
_holders: dict[tuple[int, int], object] = {}  # a file lock keeps out only other processes, and this other threads


def open_block(key: int, fill: Callable[[], Iterable[Any]]) -> BinaryIO:
    """Opens a block, which `fill` gives in parts if it is not there. An open block stays readable if it is evicted."""
    path = _path(key)
    file = _open_if_there(path)
    if file:
        return file
    with _locked(_FIRST_BLOCK + key % 2**62):
        return _open_if_there(path) or _write(path, fill())


def has(key: int) -> bool:
    return _path(key).exists()


def touch(keys: Iterable[int]) -> None:
    """Marks each block that is there as used. It is given thousands between two steps, so it builds no `Path`."""
    place = folder()
    for key in keys:
        with suppress(OSError):
            _mark_as_used(f"{place}/{_name(key)}")


def folder() -> Path:
    """The cache's folder. From the first call on, this process is a user of it. The last to exit empties it."""
    path = Path(os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir(), f"asr_train-audio-{os.getuid()}")
    user = (os.getpid(), path)
    if user not in _lock_files:
        with _writing(path):
            path.mkdir(0o700, parents=True, exist_ok=True)
            if path.lstat().st_uid != os.getuid():
                raise UserError(f"{path} belongs to another user. Choose another place with {FOLDER_VARIABLE}.")
            descriptor = _lock_files.setdefault(user, os.open(path / "locks", os.O_RDWR | os.O_CREAT))
            fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, _USERS)
    return path


def limit() -> float:
    """The cache's size in bytes."""
    written = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if 0 < float(written) < math.inf:
            return float(written) * 1e9
    raise UserError(f"{SIZE_VARIABLE} must be a number above 0, but is '{written}'.")


@atexit.register
def leave() -> None:
    """Empties the folder if no other process uses it."""
    for process, path in list(_lock_files):
        if process == os.getpid():
            descriptor = _lock_files.pop((process, path))
            with suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _USERS)  # or two that leave together would both give way
                if _try_lock(descriptor, _USERS):
                    (path / "bytes").unlink(missing_ok=True)
                    for file in _files(path):
                        file.unlink(missing_ok=True)
            os.close(descriptor)


def _path(key: int) -> Path:
    return folder() / _name(key)


def _name(key: int) -> str:
    return f"{key:016x}.block"


def _mark_as_used(path: Path | str) -> None:
    """Sets a block's time. The one that the kernel would set is too coarse to tell which of two uses came first."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def _files(place: Path) -> list[Path]:
    return list(place.glob("*.block")) + list(place.glob(f"*{PARTIAL}"))


def _open_if_there(path: Path) -> BinaryIO | None:
    with suppress(FileNotFoundError):
        _mark_as_used(path)
        return path.open("rb", buffering=0)
    return None


def _write(path: Path, parts: Iterable[Any]) -> BinaryIO:
    """Writes a block and opens it. An error in getting the parts is the caller's, and is passed on as it is."""
    partial = path.with_suffix(PARTIAL)
    size = 0
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        with _writing(path.parent):
            written = stack.enter_context(partial.open("wb"))
        for part in parts:
            part_size = memoryview(part).nbytes
            size += part_size
            if size > limit():
                raise UserError(
                    f"A file or row group that must be kept whole is larger than the cache of {limit() / 1e9:g} GB. "
                    f"Raise {SIZE_VARIABLE}."
                )
            with _writing(path.parent):
                _make_room(path.parent, part_size)
                written.write(part)
                written.flush()
        with _writing(path.parent):
            file = partial.open("rb", buffering=0)
            partial.replace(path)
    return file


def _make_room(place: Path, size: int) -> None:
    """Counts `size` more bytes as taken."""
    with _locked(_COUNTER), os.fdopen(os.open(place / "bytes", os.O_RDWR | os.O_CREAT), "r+") as counter:
        used = math.inf
        with suppress(ValueError):
            used = float(counter.read())
        if used + size > limit():
            used = _evict(place, down_to=_FULL_AFTER_EVICTING * limit() - size)
        counter.seek(0)
        counter.write(f"{used + size:<24}")


def _evict(place: Path, down_to: float) -> int:
    """Removes what has been unused for longest, and returns the size of the rest."""
    files = []
    for path in _files(place):
        with suppress(FileNotFoundError):
            files.append((path.stat(), path))
    used = sum(status.st_size for status, _ in files)
    for status, path in sorted(files, key=lambda each: each[0].st_mtime):
        is_being_written = path.suffix == PARTIAL and time.time() - status.st_mtime < _ABANDONED_SECONDS
        if used > down_to and not is_being_written:
            path.unlink(missing_ok=True)
            used -= status.st_size
    return used


@contextmanager
def _locked(byte: int) -> Iterator[None]:
    """Holds one lock against other threads and processes.

    It polls, since the kernel takes two processes whose threads wait for each other's locks for a deadlock.
    """
    descriptor = _lock_files[os.getpid(), folder()]
    name = (os.getpid(), byte)
    token = object()
    while _holders.setdefault(name, token) is not token:
        time.sleep(_POLL_SECONDS)
    try:
        while not _try_lock(descriptor, byte):
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        with suppress(OSError):  # the process may have left already
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
        del _holders[name]


def _try_lock(descriptor: int, byte: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


@contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = f"{FOLDER_VARIABLE} moves it, and {SIZE_VARIABLE} limits it"
        raise UserError(f"Cannot keep audio in {place}: {error.strerror}. {advice}.") from error
