"""Paths that stand for many files, such as audio_{0..99}.tar, which NeMo also writes as audio__OP_0..99_CL_.tar."""

import math
import re
from itertools import product
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.data.formats.remote_path import as_path
from asr_train.data.formats.source import no_such_data
from asr_train.data.formats.store_view import StoreView
from asr_train.storage.stores import is_url

MOST_FILES = 1_000_000
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_)")


def data_files(path: str, view: StoreView | None = None) -> list[Path]:
    """Each of them must exist."""
    view = view or StoreView()
    whole = as_path(path, view)
    if whole.exists():
        return [whole]
    ranges = [(range(int(first), int(last) + 1), len(first)) for first, last in _RANGE.findall(path)]
    if not 0 < (count := math.prod(len(numbers) for numbers, _ in ranges)) <= MOST_FILES:
        raise UserError(f"{path} stands for {count:,} files, but a pattern must give from 1 to {MOST_FILES:,}.")
    texts = _RANGE.split(path)[::3]
    files = []
    for chosen in product(*(numbers for numbers, _ in ranges)):
        written = [str(number).zfill(width) for number, (_, width) in zip(chosen, ranges, strict=True)]
        name = "".join(text + number for text, number in zip(texts, [*written, ""], strict=True))
        file = as_path(name, view)
        if not file.exists():
            raise _missing(name)
        files.append(file)
    return files


def _missing(name: str) -> UserError:
    if is_url(name):
        return UserError(f"There is nothing at {name}. Check the URL, and that your credentials let you see it.")
    if _HUB_NAME.fullmatch(name) and not Path(name).parent.exists() and not Path(name).suffix[1:].isalpha():
        return UserError(f"{no_such_data(name)} For the data set on Hugging Face, write hf://datasets/{name}.")
    return no_such_data(name)


def exists(path: Path) -> bool:
    """For a pattern, whether its first file does."""
    return path.exists() or Path(_RANGE.sub(r"\1", str(path))).exists()
