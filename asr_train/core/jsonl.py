"""Reading and writing the JSON lines that a run appends to."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

JsonRow = dict[str, Any]


def read_rows(path: Path) -> Iterator[JsonRow]:
    """Leaves out a last line that a crash cut short, or that is still being written."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"}\n"))


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
