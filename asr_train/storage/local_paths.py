"""Labels that stand for local paths in files that people share.

A label is a digest of its path. The path itself is kept in a record that stays behind: a folder with a file for each
label, in the run folder and in the user's cache.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.storage.files import cache_folder

RECORD = "local_paths"
_PREFIX = "local:"


def is_label(text: str) -> bool:
    return re.fullmatch(_PREFIX + "[0-9a-f]{16}", text) is not None


def label_for(path: str) -> str:
    if is_label(path):
        return path
    return _PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def remember(path: str, folder: Path) -> None:
    """Adds a path to the record in this folder."""
    label = label_for(path)
    if label == path or _recorded(label, folder):
        return
    file = _file_of(label, folder)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(os.fsencode(path))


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
        path = os.fsdecode(_file_of(label, folder).read_bytes())
        if label_for(path) == label:  # it is not, after a write that was cut short
            return path
    return None
