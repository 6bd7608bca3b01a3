"""Takes data that are in memory: a DataFrame, a `datasets.Dataset` or a list of dicts.

They are written into the cache as a manifest, under a name that their content gives. So they are read as any table is,
other processes can open them, and the same data resume a run.
"""

import hashlib
import itertools
import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from torch import Tensor

from asr_train.api.samples import has_its_rate, samples_by_channel
from asr_train.core.errors import UserError, some
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.formats.roles import USUAL, has_role
from asr_train.data.formats.source import stem_of
from asr_train.data.formats.text_files import column_name
from asr_train.storage.files import cache_folder
from asr_train.storage.writing import new_file, writing

logger = logging.getLogger(__name__)

_OF_SAMPLES = USUAL["audio"] | {"array", "audio_array", "samples", "waveform", "bytes"}
_OF_THE_RATE = ("sampling_rate", "sample_rate", "sr")
_HIGHEST_RATE = 384_000


def is_table(data: Any) -> bool:
    """Whether these are rows, and not a path or several sets."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return not isinstance(data, Mapping) and any(hasattr(data, name) for name in ("columns", "features"))


def path_of(data: Any, name: str = "data", output: str | None = None) -> str:
    """The path of one set: its own, or that of its manifest in the cache, which messages then call `name`.

    `output` is a manifest that will be made of it. The table's own audio then goes beside that, to outlast the cache.
    """
    if isinstance(data, str | os.PathLike):
        return str(os.fspath(data))
    if is_table(data):
        return str(_Writer(output).write(_rows(data), _labels(data), name))
    remedy = "Give a path, a DataFrame, a datasets.Dataset, or a list with a dict for each clip."
    if isinstance(data, Mapping):
        remedy = f"Choose one by its key ({some(list(map(str, data)))}), or give a list with a dict for each clip."
    raise UserError(f"A {type(data).__name__} is not one set of data. {remedy}")


def paths_of(data: Any, name: str = "data") -> list[str]:
    """The paths of one set or of several."""
    if is_table(data) or isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        return [path_of(data, name)]
    return list(dict.fromkeys(path_of(each, name) for each in data))


def _rows(table: Any) -> Iterable[Mapping[str, Any]]:
    if hasattr(table, "features"):
        return _rows_of_a_dataset(table)
    if hasattr(table, "to_pylist"):  # pyarrow
        return list(table.to_pylist())
    if hasattr(table, "to_dicts"):  # Polars
        return list(table.to_dicts())
    if not hasattr(table, "columns"):
        return list(table)
    if table.columns.has_duplicates:
        raise UserError(f"The DataFrame has two columns named '{table.columns[table.columns.duplicated()][0]}'.")
    if all(table.index.names) and not set(table.index.names) & set(table.columns):
        table = table.reset_index()
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def _labels(table: Any) -> Iterable[Any]:
    """What each row goes by if it has no ID. A DataFrame's index stays with its rows when those are sorted or split."""
    index = getattr(table, "index", None)
    if getattr(index, "is_unique", False):
        return list(table.index)
    return itertools.count()


def _rows_of_a_dataset(dataset: Any) -> Iterator[Mapping[str, Any]]:
    """Its audio is left as it is stored, and its classes get their names."""
    import datasets

    if getattr(dataset, "format", {}).get("type") != "custom":  # which is the user's own transform
        dataset = dataset.with_format(None)
    classes = {}
    for name, feature in dict(dataset.features or {}).items():
        if isinstance(feature, datasets.Audio | datasets.Image):
            dataset = dataset.cast_column(name, type(feature)(decode=False))
        elif isinstance(feature, datasets.ClassLabel):
            classes[name] = dict(enumerate(feature.names))
    for row in dataset:
        yield row | {name: names.get(row[name]) for name, names in classes.items() if name in row}


class _Writer:
    """Writes one table's manifest, and a file for each clip that the table holds itself."""

    def __init__(self, output: str | None) -> None:
        self.folder = cache_folder().absolute() / "tables"
        self.clips = self.folder / "clips"
        if output:
            self.clips = Path(f"{output}.audio").absolute()
        self.left_out: dict[str, None] = {}
        self.has_assumed_the_rate = False

    def write(self, rows: Iterable[Mapping[str, Any]], labels: Iterable[Any], name: str) -> Path:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.folder.chmod(0o700)
        lines = []
        for row, label in zip(rows, labels, strict=False):
            try:
                lines.append(json.dumps(self._row(row, label)) + "\n")
            except UserError as error:
                raise UserError(f"Row {label} of the data: {error}") from error
        if not lines:
            raise UserError("The data have no rows.")
        if self.left_out:
            logger.info("Columns of lists, bytes or objects are not kept: %s.", some(list(self.left_out)))
        if self.has_assumed_the_rate:
            logger.warning("The samples are taken to be at 16 kHz. If they are not, add a column sampling_rate.")
        text = "".join(lines)
        path = self.folder / hashlib.sha256(text.encode()).hexdigest()[:20] / f"{name}.jsonl"
        with writing(path):
            path.parent.mkdir(exist_ok=True)
        with new_file(path) as staged:
            staged.write_text(text)
        return path

    def _row(self, given: Mapping[str, Any], label: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise UserError(f"it is a {type(given).__name__}, and the first row is a dict.")
        cells = {column_name(str(key)): value for key, value in given.items()}
        if len(cells) < len(given):
            raise UserError("two of its columns have names that differ only in letter case.")
        held = _columns_with_audio(cells)
        row = {}
        for name, cell in cells.items():
            if name in held:
                row[name] = self._clip(cell, cells)
            elif isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:
                row[name] = cell["path"]
            else:
                row[name] = self._plain(name, cell)
        if len(held) == 1:  # any other column that names the audio's file tells only where that once was
            row.setdefault("audio", row[held[0]])
        if held and not has_role("id", cells):
            row["id"] = _name_of(cells[held[0]]) or str(label)
        return row

    def _plain(self, column: str, cell: Any) -> Any:
        """The cell as a value of JSON."""
        if isinstance(cell, np.generic) or (isinstance(cell, Tensor) and not cell.ndim):
            cell = cell.item()
        if isinstance(cell, float) and not np.isfinite(cell):
            return None
        if cell is None or isinstance(cell, str | int | float):
            return cell
        if isinstance(cell, os.PathLike):
            return os.fspath(cell)
        if isinstance(cell, timedelta):
            return cell.total_seconds()
        if isinstance(cell, date | time | Decimal | uuid.UUID):
            return str(cell)
        if isinstance(cell, Mapping):
            return {str(key): self._plain(column, each) for key, each in cell.items()}
        if isinstance(cell, list | tuple) and not (cell and isinstance(cell[0], Real)):
            return [self._plain(column, each) for each in cell]
        self.left_out[column] = None
        return None

    def _clip(self, cell: Any, row: Mapping[str, Any]) -> str:
        """Writes the audio in a cell, unless that has been done, and returns its path."""
        rate = next((row[name] for name in _OF_THE_RATE if row.get(name) is not None), None)
        if isinstance(cell, Mapping) and cell.get("array") is not None:
            return self._of_samples(cell["array"], cell.get("sampling_rate", rate))
        if isinstance(cell, Mapping):
            cell = cell["bytes"]
        if isinstance(cell, bytes):
            path = self._place_of(hashlib.sha256(cell).hexdigest()[:32])
            if not _is_whole(path, len(cell)):
                with new_file(path) as staged:
                    staged.write_bytes(cell)
            return str(path)
        if has_its_rate(cell):
            return self._of_samples(*cell)
        return self._of_samples(cell, rate)

    def _of_samples(self, given: Any, rate: Any) -> str:
        if rate is None:
            self.has_assumed_the_rate = True
            rate = SAMPLE_RATE
        if not (isinstance(rate, Real) and 0 < float(rate) <= _HIGHEST_RATE and float(rate).is_integer()):
            raise UserError(f"its sampling rate is {rate!r}, but must be a whole number up to {_HIGHEST_RATE:,}.")
        samples = np.ascontiguousarray(samples_by_channel(given))
        digest = hashlib.sha256(f"{int(float(rate))} {samples.shape}".encode() + samples.tobytes())
        path = self._place_of(f"{digest.hexdigest()[:32]}.wav")
        if not _is_whole(path, samples.nbytes):
            with new_file(path) as staged, staged.open("wb") as file:
                soundfile.write(file, samples, int(float(rate)), "FLOAT", format="WAV")
        return str(path)

    def _place_of(self, name: str) -> Path:
        with writing(self.clips):
            self.clips.mkdir(parents=True, exist_ok=True)
        return self.clips / name


def _is_whole(path: Path, least_bytes: int) -> bool:
    return path.is_file() and path.stat().st_size >= least_bytes


def _columns_with_audio(cells: Mapping[str, Any]) -> list[str]:
    """Those with samples or a file's bytes, and not a path. Beside a column of audio, other numbers are no samples."""
    has_a_usual_name = not _OF_SAMPLES.isdisjoint(cells)
    held = []
    for name, cell in cells.items():
        may_be_raw = name in _OF_SAMPLES or not has_a_usual_name
        if _is_marked_as_audio(name, cell) or (may_be_raw and _is_raw(cell)):
            held.append(name)
    return held


def _is_marked_as_audio(column: str, cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return cell.get("array") is not None or (cell.get("bytes") is not None and "image" not in column)
    return has_its_rate(cell)


def _is_raw(cell: Any) -> bool:
    if isinstance(cell, bytes | np.ndarray | Tensor):
        return True
    return isinstance(cell, Sequence) and len(cell) > 0 and isinstance(cell[0], Real)


def _name_of(cell: Any) -> str:
    if isinstance(cell, Mapping) and cell.get("path"):
        return stem_of(str(cell["path"]))
    return ""
