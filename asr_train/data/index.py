"""A corpus's index: columns of numbers in memory-mapped files, and a file of records that is read row by row."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asr_train.core.files import read_json
from asr_train.core.problems import Problem, Reason
from asr_train.core.utterance import AudioRef, Utterance

COLUMNS = {
    "end": np.int64,  # the offset at which the row ends in the records file
    "samples": np.uint32,  # as measured, at 16 kHz; 0 if the audio is unusable
    "shard": np.uint32,  # a hash of the tar file's name; 0 for a file of its own
    "id": np.int64,  # this and the following are hashes
    "speaker": np.int64,  # 0 if unknown
    "content": np.int64,  # of the audio, wherever it lies
    "label": np.int64,  # of the transcripts, language, prompt and task
    "stamp": np.int64,  # of the audio file's size and time
}
RECORDS, PROBLEMS, META = "records.jsonl", "problems.jsonl", "meta.json"


def encode_record(utterance: Utterance) -> bytes:
    return json.dumps(utterance, separators=(",", ":")).encode() + b"\n"


def _decode_record(record: bytes) -> Utterance:
    key, audio, *rest = json.loads(record)
    return Utterance(key, AudioRef(*audio), *rest)


def file_stamp(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return (status.st_mtime_ns * 1_000_003 + status.st_size + 1) % 2**63


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta: dict[str, Any] = read_json(folder / META)
        self.columns = {
            name: np.asarray(np.memmap(folder / f"{name}.bin", kind, "r")) for name, kind in COLUMNS.items()
        }
        self.samples = self.columns["samples"]
        self._records = (folder / RECORDS).open("rb", buffering=0)

    def __del__(self) -> None:
        if hasattr(self, "_records"):
            self._records.close()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Utterance:
        ends = self.columns["end"]
        start = int(ends[row - 1]) if row else 0
        return _decode_record(os.pread(self._records.fileno(), int(ends[row]) - start, start))

    def __iter__(self) -> Iterator[Utterance]:
        with (self.folder / RECORDS).open("rb") as records:
            yield from map(_decode_record, records)

    def problems(self) -> Iterator[tuple[int, Problem]]:
        """What indexing found, each with its row."""
        with (self.folder / PROBLEMS).open("rb") as file:
            for row, key, reason, *rest in map(json.loads, file):
                yield row, Problem(key, Reason(reason), *rest)
