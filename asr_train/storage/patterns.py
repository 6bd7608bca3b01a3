"""The files that a user's path stands for: itself, or many, as audio_{0..99}.tar or NeMo's audio__OP_0..99_CL_.tar."""

import math
import re
from itertools import product
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.storage.paths import DataPath, as_path
from asr_train.storage.store_view import StoreView
from asr_train.storage.stores import is_url, without_secrets

MOST_FILES = 1_000_000
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_)")


def data_files(path: str, view: StoreView | None = None) -> list[DataPath]:
    """The files or the folder that a path names. Each of them must exist."""
    view = view or StoreView()
    whole = as_path(path, view)
    if whole.exists():
        return [whole]
    bounds = _RANGE.findall(path)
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
