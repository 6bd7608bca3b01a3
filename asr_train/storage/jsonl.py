"""Reading and writing the JSON lines that a run appends to."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

JsonRow = dict[str, Any]


def read_rows(path: Path, damaged: list[int] | None = None) -> Iterator[JsonRow]:
    """Leaves out a last line that a crash cut short, and lines that are damaged, whose numbers go into `damaged`."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line.rpartition(b"\0")[2])  # a power cut leaves NUL bytes where earlier rows were
            if damaged is not None and (b"\0" in line or not isinstance(row, dict)) and line.endswith(b"\n"):
                damaged += [number] if line.strip() else []
            if isinstance(row, dict) and line.endswith(b"\n"):
                yield row


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
