"""Reading files, finding the cache, and locks that end with their process."""

import fcntl
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error


def checksum(path: Path, start: int = 0) -> int:
    """The CRC-32 of the bytes from `start` on."""
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc


def file_stamp(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return (status.st_mtime_ns * 1_000_003 + status.st_size + 1) % 2**63


def is_blanked(path: Path) -> bool:
    """Whether a text file is as a power cut leaves one: empty, or with NUL bytes."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
    return not start or b"\0" in start


def cache_folder(setting: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "asr_train")
    folder = Path(setting or os.environ.get("ASR_TRAIN_CACHE") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the cache {folder}: {error.strerror}. {MOVING_THE_CACHE}") from error
    return folder


MOVING_THE_CACHE = "ASR_TRAIN_CACHE or data.cache_dir moves the cache."


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Raises BlockingIOError if the lock is held and `wait` is false.

    A POSIX lock works on NFS and, unlike flock, is not inherited by loader workers that outlive a killed trainer.
    """
    with path.open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
