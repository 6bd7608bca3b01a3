"""Paths that stand for many files, such as audio_{0..99}.tar, which NeMo also writes as audio__OP_0..99_CL_.tar."""

import math
import re
from itertools import product
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.data.manifests.source import no_such_data

MOST_FILES = 1_000_000
_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_)")


def data_files(path: str) -> list[Path]:
    """Each of them must exist."""
    if Path(path).exists():
        return [Path(path)]
    ranges = [(range(int(first), int(last) + 1), len(first)) for first, last in _RANGE.findall(path)]
    if not 0 < (count := math.prod(len(numbers) for numbers, _ in ranges)) <= MOST_FILES:
        raise UserError(f"{path} stands for {count:,} files, but a pattern must give from 1 to {MOST_FILES:,}.")
    texts, files = _RANGE.split(path)[::3], []
    for chosen in product(*(numbers for numbers, _ in ranges)):
        written = [str(number).zfill(width) for number, (_, width) in zip(chosen, ranges, strict=True)]
        name = "".join(text + number for text, number in zip(texts, [*written, ""], strict=True))
        if not Path(name).exists():
            raise no_such_data(name)
        files.append(Path(name))
    return files


def exists(path: Path) -> bool:
    """For a pattern, whether its first file does."""
    return path.exists() or Path(_RANGE.sub(r"\1", str(path))).exists()
