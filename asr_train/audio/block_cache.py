"""A folder of bounded size on this machine's own disk, in which all processes share blocks that are costly to get."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

from asr_train.core.errors import UserError
from asr_train.core.files import locked

FOLDER_VARIABLE, SIZE_VARIABLE = "ASR_TRAIN_AUDIO_CACHE", "ASR_TRAIN_AUDIO_CACHE_GB"
_DEFAULT_GB = 10
_FULL_AFTER_EVICTING = 0.9  # so that the folder is not listed again for each new block
_LOCKS = 64  # processes that fill different blocks seldom wait for each other
_ONE_THREAD = Lock()  # a file lock keeps out only other processes


def open_block(key: int, fill: Callable[[], Sequence[Any]]) -> BinaryIO:
    """`fill` gives the block's bytes, in parts. It stays readable while it is open, even if it is evicted."""
    path = _folder() / f"{key:016x}.block"
    if file := _open_if_there(path):
        return file
    with _ONE_THREAD, locked(path.with_name(f"{key % _LOCKS}.lock")):
        if file := _open_if_there(path):
            return file
        parts, partial = fill(), path.with_name(f"{key % _LOCKS}.partial")
        try:
            _make_room(path.parent, sum(memoryview(part).nbytes for part in parts))
            with partial.open("wb") as written:
                written.writelines(parts)
            file = partial.open("rb", buffering=0)
            partial.replace(path)
        except OSError as error:
            raise _cannot_write(path.parent, error) from error
        return file


def clear() -> None:
    """Another job that is using the blocks makes them again."""
    with suppress(OSError, UserError):
        _make_room(_folder(), math.inf)


def _open_if_there(path: Path) -> BinaryIO | None:
    with suppress(FileNotFoundError):
        os.utime(path)
        return path.open("rb", buffering=0)
    return None


def _make_room(folder: Path, size: float) -> None:
    """Removes the blocks that have been unused for longest, and counts `size` bytes as taken."""
    limit, counter = _limit(), folder / "bytes"
    with locked(folder / "bytes.lock"):
        used = math.inf
        with suppress(FileNotFoundError, ValueError):
            used = float(counter.read_text())
        if used + size > limit:
            blocks = sorted(((path.stat(), path) for path in folder.glob("*.block")), key=lambda each: each[0].st_mtime)
            used = sum(status.st_size for status, _ in blocks)
            for status, path in blocks:
                if used + size > _FULL_AFTER_EVICTING * limit:
                    path.unlink()
                    used -= status.st_size
        counter.write_text(str(used + size))


def _limit() -> float:
    written = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if 0 < float(written) < math.inf:
            return float(written) * 1e9
    raise UserError(f"{SIZE_VARIABLE} must be a number above 0, but is '{written}'.")


def _folder() -> Path:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir(), f"asr_train-audio-{os.getuid()}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from error
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Choose another place with {FOLDER_VARIABLE}.")
    return folder


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot keep audio in {folder}: {error.strerror}. {FOLDER_VARIABLE} moves it, and {SIZE_VARIABLE} limits it."
    )
