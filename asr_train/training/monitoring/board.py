"""Writes scalars for TensorBoard.

Its own writer opens the file by name for every write, from a thread whose errors would end the run. This one keeps
the file open, so deleting or moving the folder does no harm.
"""

import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Earlier files' values from `first_step` on are hidden, since those steps are redone."""
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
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
