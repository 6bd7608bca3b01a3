"""Reading JSON and JSON lines, checking files, finding the cache, and locks that end with their process."""

import fcntl
import json
import math
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError

JsonRow = dict[str, Any]

MOVING_THE_CACHE = "ASR_TRAIN_CACHE or data.cache_dir moves the cache."

# By process and file, so that a forked process starts afresh. A lock on a file keeps out only other processes.
_thread_locks: dict[tuple[int, str], threading.Lock] = {}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error


def read_rows(path: Path, damaged: list[int] | None = None) -> Iterator[JsonRow]:
    """The rows of a file of JSON lines that a run appends to.

    A last line that a crash cut short is left out. So are damaged lines, whose numbers go into `damaged`.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            row = _parse_row(line.rpartition(b"\0")[2])  # a power cut leaves NUL bytes where earlier rows were
            if damaged is not None and (row is None or b"\0" in line):
                damaged.append(number)
            if row is not None:
                yield row


def _parse_row(line: bytes) -> JsonRow | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(row, dict):
        return row
    return None


def finite(value: Any) -> Any:
    """The value with None for each NaN or infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def checksum(path: Path, start: int = 0) -> int:
    """The CRC-32 of the bytes from `start` on."""
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc


def file_stamp(path: str) -> int:
    """A number that changes with a file's size and time. It is 0 if there is no file."""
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


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock on a file. Raises BlockingIOError if another process or thread has it and `wait` is false.

    A POSIX lock works on NFS and, unlike flock, is not inherited by loader workers that outlive a killed trainer.
    """
    flags = fcntl.LOCK_EX
    if not wait:
        flags |= fcntl.LOCK_NB
    thread_lock = _thread_locks.setdefault((os.getpid(), os.path.realpath(path)), threading.Lock())
    if not thread_lock.acquire(blocking=wait):
        raise BlockingIOError(f"{path} is locked")
    try:
        with path.open("a") as file:
            fcntl.lockf(file, flags)
            yield
    finally:
        thread_lock.release()
