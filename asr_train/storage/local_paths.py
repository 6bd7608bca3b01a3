"""Labels that stand for local paths in files that people share.

A label is a digest of its path under the user's secret key, since a plain one would confirm a guess at the path. The
path itself is kept in a record that stays behind: a folder with a file for each label, in the run folder and in the
user's cache.
"""

import hmac
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.storage.files import cache_folder

RECORD = "local_paths"
_PREFIX = "local:"
_KEY = "local_paths.key"
_KEY_BYTES = 32
_END = b"\0"  # after a recorded path, so that a write that was cut short shows


def is_label(text: str) -> bool:
    return re.fullmatch(_PREFIX + "[0-9a-f]{16}", text) is not None


def label_for(path: str) -> str:
    if is_label(path):
        return path
    return _PREFIX + hmac.new(_key(), os.fsencode(path), "sha256").hexdigest()[:16]


@cache
def _key() -> bytes:
    """The key in the user's cache. Labels are looked up and never checked, so one that is lost does no harm."""
    new = secrets.token_bytes(_KEY_BYTES)
    with suppress(OSError, UserError):
        file = cache_folder() / _KEY
        with open(file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            if stream.tell() < _KEY_BYTES:
                stream.write(new)  # of several processes that append at once, all then read the first one's
            stream.seek(0)
            return stream.read(_KEY_BYTES)
    return new


def remember(path: str, folder: Path) -> None:
    """Adds a path to the record in this folder."""
    label = label_for(path)
    if label == path or _recorded(label, folder):
        return
    file = _file_of(label, folder)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(os.fsencode(path) + _END)


def remember_in_the_cache(path: str) -> None:
    with suppress(OSError, UserError):  # a home folder may be read-only, and the path can still be named
        remember(path, cache_folder())


def recall(label: str, folders: Iterable[Path] = ()) -> str:
    """The path that a label stands for, by the record in one of these folders or the cache. Else the label itself."""
    if not is_label(label):
        return label
    for folder in folders:
        path = _recorded(label, folder)
        if path:
            return path
    with suppress(UserError):
        return _recorded(label, cache_folder()) or label
    return label


def _file_of(label: str, folder: Path) -> Path:
    return folder / RECORD / label.removeprefix(_PREFIX)


def _recorded(label: str, folder: Path) -> str | None:
    with suppress(OSError):
        content = _file_of(label, folder).read_bytes()
        if content.endswith(_END):
            return os.fsdecode(content.removesuffix(_END))
    return None
