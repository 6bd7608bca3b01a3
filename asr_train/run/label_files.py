"""The files in a run's folder with labels that its starting model gave. With them it resumes without that model."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.objectives.builder import RunContext
from asr_train.storage.files import JsonRow, checksum
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file


def write_labels(run: RunContext, name: str, rows: Iterable[JsonRow]) -> str:
    """Writes a file of JSON lines, and returns its checksum."""
    file = run.folder / LABELS / name
    file.parent.mkdir(exist_ok=True)
    with new_file(file) as staged, staged.open("w", encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return _checksum(file)


def fetch_labels(run: RunContext, name: str, expected: str) -> None:
    """Checks a resumed run's file against its checksum. That of another run is copied into this one's folder."""
    assert run.resumed_from
    own = run.folder / LABELS / name
    source = run.resumed_from / LABELS / name
    if own.is_file() and _checksum(own) == expected:
        return
    if not (source.is_file() and _checksum(source) == expected):
        raise UserError(
            f"{source} is missing or has changed, and it holds the labels that the run trains on. Put it back, "
            f"or start from the run's weights in another output_dir with init_from.path={run.resumed_from}."
        )
    own.parent.mkdir(exist_ok=True)
    with new_file(own) as staged:
        shutil.copyfile(source, staged)


def _checksum(file: Path) -> str:
    return f"{checksum(file):08x}"
