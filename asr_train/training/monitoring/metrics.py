"""What a run writes as it goes: metrics, skipped utterances, saves and resumes, and the trackers' copies."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from asr_train.core.schema import flatten
from asr_train.core.utterance import Problem
from asr_train.storage.files import JsonRow, finite, read_rows
from asr_train.storage.run_files import DIAGNOSIS, EVENTS, METRICS, SKIPPED, TENSORBOARD
from asr_train.storage.writing import copy_aside, new_file, replace_text
from asr_train.training.progress import Progress

logger = logging.getLogger(__name__)


class _RowFile:
    """A file of JSON lines, which starts with the `first` rows and those of its old ones that pass `keep`."""

    def __init__(self, path: Path, first: Iterable[JsonRow], keep: Callable[[JsonRow], bool]) -> None:
        damaged: list[int] = []
        with new_file(path) as staged:
            with staged.open("w", encoding="utf-8", errors="backslashreplace") as self.file:
                self.write(first)
                self.write(row for row in read_rows(path, damaged) if type(row.get("step")) is int and keep(row))
            if damaged:
                logger.warning(
                    "Line %d of %s is damaged and is left out. The file was: %s",
                    damaged[0],
                    path,
                    copy_aside(path, "damaged"),
                )
        self.file = path.open("a", encoding="utf-8", errors="backslashreplace")

    def write(self, rows: Iterable[JsonRow]) -> None:
        self.file.writelines(json.dumps(finite(row), ensure_ascii=False) + "\n" for row in rows)
        self.file.flush()

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())


class _Board:
    """Writes scalars for TensorBoard.

    Its own writer opens the file by name for every write, from a thread whose errors would end the run. This one keeps
    the file open, so deleting or moving the folder does no harm.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        """Earlier files' values from `first_step` on are hidden, since those steps are redone."""
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.records = RecordWriter((folder / name).open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": key, "simple_value": each} for key, each in numbers.items()]})

    def close(self) -> None:
        self.records.close()

    def _write(self, **fields: Any) -> None:
        self.records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.records.flush()


class MetricsWriter:
    """Writes rank 0's logs. A resumed run drops the rows written after its checkpoint, since those steps are redone."""

    def __init__(
        self, folder: Path, state: Progress, left_out: Iterable[Problem], tensorboard: bool, trackers: list[Any]
    ) -> None:
        self.folder = folder
        self.trackers = trackers
        step = state.position.step

        def is_saved(row: JsonRow) -> bool:
            is_validation = "set" in row
            if is_validation and state.validation_due:  # that of this step is made again
                return row["step"] < step
            return row["step"] <= step

        self.metrics = _RowFile(folder / METRICS, (), is_saved)
        self.skipped = _RowFile(folder / SKIPPED, _skipped_rows(0, left_out), lambda row: 0 < row["step"] <= step)
        self.events = _RowFile(folder / EVENTS, (), lambda row: 0 < row["step"] <= step)
        if step:
            self.note("resume", step)
        self.boards = []
        if tensorboard:
            self.boards.append(_Board(folder / TENSORBOARD, step + 1))

    def log(self, *rows: JsonRow) -> None:
        self.metrics.write(rows)  # all of them before a tracker can fail
        for row in rows:
            self._track(row)

    def _track(self, row: JsonRow) -> None:
        group = f"valid/{row['set']}" if "set" in row else "train"
        values = flatten(finite(row))
        numbers = {
            f"{group}/{key}": each for key, each in values.items() if key != "step" and type(each) in (int, float)
        }
        for tracker in (*self.boards, *self.trackers):
            tracker.log(numbers, row["step"])

    def note(self, event: str, step: int) -> None:
        self.events.write([{"event": event, "step": step, "time": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())}])

    def diagnose(self, by_set: JsonRow) -> None:
        """Writes the latest validation's errors for the report, which may be reading at any time."""
        replace_text(self.folder / DIAGNOSIS, json.dumps(by_set))

    def skip(self, step: int, problems: Iterable[Problem]) -> None:
        self.skipped.write(_skipped_rows(step, problems))

    def sync(self) -> None:
        """Puts the logs on the disk, so that the next checkpoint is never ahead of them."""
        self.metrics.sync()
        self.skipped.sync()

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()
        files: list[Any] = [self.metrics.file, self.skipped.file, self.events.file, *self.boards]
        for file in files:
            with suppress(OSError):  # what it could not write has been reported, and is later than the last save
                file.close()


def _skipped_rows(step: int, problems: Iterable[Problem]) -> Iterator[JsonRow]:
    return ({"step": step} | each.as_row() for each in problems)
