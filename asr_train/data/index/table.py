"""A corpus's index: columns of numbers in memory-mapped files, and a file of records that is read row by row."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from asr_train.core.seeds import scramble
from asr_train.core.utterance import AudioRef, Problem, Reason, Utterance
from asr_train.data.naming import numbered
from asr_train.storage.files import read_json

COLUMNS = {
    "end": np.int64,  # the offset at which the row ends in the records file
    "samples": np.uint32,  # as measured or stated, at 16 kHz; 0 if the audio is unusable
    "shard": np.uint32,  # a hash of the name of the file that holds many clips; 0 for a file of its own
    "id": np.int64,  # of the ID as it was given; this and the following are hashes
    "speaker": np.int64,  # 0 if unknown
    "content": np.int64,  # of the audio, wherever it lies; 0 if it was not read
    "label": np.int64,  # of the transcripts, language, prompt and task
    "kind": np.uint32,  # of the language, the task and whether a model wrote the text, which one window cannot mix
    "gap": np.int32,  # samples since the end of the row before, or -1 if it is not an earlier segment of this audio
    "block": np.int64,  # see `pieces.block_id`
    "untranscribed": np.bool_,  # whether it has no text, or has speech and a text without words
    "repeat": np.uint32,  # the number after an ID that an earlier row has too; else 0
    "place": np.int64,  # a hash of where the clip's recording lies
    "recording": np.int64,  # a hash of the whole recording, wherever it lies; `place` if it was not read
    "start_ms": np.int32,  # with the next, the clip's span in the recording as that is stored
    "stop_ms": np.int32,
    "sentence": np.int64,  # a hash of the transcript without case and punctuation
    "words": np.uint32,  # in the transcript; characters, in a script without spaces
}
OF_THE_AUDIO = ("samples", "content", "untranscribed")  # the columns that need the audio to be there
RECORDS = "records.jsonl"
PROBLEMS = "problems.jsonl"
META = "meta.json"
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)  # `dumps` would make one for each row


def encode_record(utterance: Utterance) -> bytes:
    return _ENCODER.encode(utterance).encode() + b"\n"


def decode_record(record: bytes) -> Utterance:
    key, audio, *rest = json.loads(record)
    return Utterance(key, AudioRef(*audio), *rest)


def line_at(file: BinaryIO, ends: np.ndarray, row: int) -> bytes:
    """One line of a file whose lines end at these offsets. Threads may share the file."""
    start = int(ends[row - 1]) if row else 0
    return os.pread(file.fileno(), int(ends[row]) - start, start)


def encode_problem(row: int, problem: Problem) -> str:
    return json.dumps([row, *problem]) + "\n"


def fingerprint_of(columns: Mapping[str, np.ndarray]) -> dict[str, str]:
    parts = {"ids": "id", "speakers": "speaker", "durations": "samples", "audio": "content", "transcripts": "label"}
    return {part: _digest(columns[name]) for part, name in parts.items()}


def _digest(column: np.ndarray) -> str:
    return f"{np.bitwise_xor.reduce(scramble(column.astype(np.uint64), np.arange(len(column)))):016x}"


def is_in_use(folder: Path) -> bool:
    """Whether any process, this one included, has the index open."""
    try:
        with (folder / RECORDS).open("r+b") as records:
            fcntl.flock(records, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class Index:
    """An index that is open for reading. It holds a lock, so that its folder is not removed meanwhile.

    Each of its utterances has an ID of its own, and those that are not transcribed have None for their text.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder.parent  # of all versions of this corpus's index
        self.meta: dict[str, Any] = read_json(folder / META)
        self.columns = {
            name: np.asarray(np.memmap(folder / f"{name}.bin", kind, "r")) for name, kind in COLUMNS.items()
        }
        self.samples = self.columns["samples"]
        self._records = (folder / RECORDS).open("rb", buffering=0)
        fcntl.flock(self._records, fcntl.LOCK_SH)
        self.targets: dict[int, np.ndarray] = {}  # kept open for `TextEncoder`, by its key
        self.prefixes: dict[int, str] = {}  # by row: what tells its ID from one in another corpus of this command
        self._restored: dict[int, bool] = {}  # by row: whether its audio counts as usable, against what was found
        self._languages: np.ndarray | None = None  # see `assume_languages`

    def __del__(self) -> None:
        if hasattr(self, "_records"):
            self._records.close()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Utterance:
        utterance = self._row(row)
        if self._languages is not None and self._languages[row]:
            return utterance._replace(language=self._languages[row].decode())
        return utterance

    def _row(self, row: int) -> Utterance:
        return self._as_used(row, self.as_given(row))

    def as_given(self, row: int) -> Utterance:
        """The utterance with the ID and text that the data gave it."""
        return decode_record(line_at(self._records, self.columns["end"], row))

    def __iter__(self) -> Iterator[Utterance]:
        with (self.folder / RECORDS).open("rb") as records:
            for row, record in enumerate(records):
                yield self._as_used(row, decode_record(record))

    def _as_used(self, row: int, utterance: Utterance) -> Utterance:
        repeat = int(self.columns["repeat"][row])
        if repeat or row in self.prefixes:
            utterance = utterance._replace(id=self.prefixes.get(row, "") + numbered(utterance.id, repeat))
        if self.columns["untranscribed"][row] and utterance.text is not None:
            utterance = utterance._replace(text=None)
        return utterance

    @property
    def uses_block_cache(self) -> bool:
        return bool(self.meta["is_read_in_groups"] or self.meta["is_remote"])

    @property
    def fetches_whole_groups(self) -> bool:
        """Whether one clip costs the download of a whole row group or tar file."""
        return bool(self.meta["is_read_in_groups"] and self.meta["is_remote"])

    def problems(self) -> Iterator[tuple[int, Problem]]:
        """What indexing found, each with its row."""
        with (self.folder / PROBLEMS).open("rb") as file:
            for row, _, reason, *rest in map(json.loads, file):
                if not (Reason(reason).leaves_no_audio and self._restored.get(row)):
                    yield row, Problem(self[row].id, Reason(reason), *rest)
        for row, is_usable in self._restored.items():
            if not is_usable:
                yield row, Problem(self[row].id, Reason.UNREADABLE_AUDIO, "it could not be read when the run began")
        for row in np.flatnonzero(self.columns["untranscribed"]).tolist():
            given = self.as_given(row)
            detail = ""
            if given.text is not None:
                detail = "it holds speech, but its text has no words"
            yield row, Problem(self._as_used(row, given).id, Reason.NO_TRANSCRIPT, detail)

    def assume_languages(self, codes: np.ndarray) -> None:
        """Gives rows these languages, as [rows] of bytes that may be empty, when they are looked up in this process.

        Iteration still gives the rows as they were read, since what is cached of them is shared with other runs.
        """
        self._languages = codes
        names, numbers = np.unique(codes, return_inverse=True)
        self.columns["kind"] = self.columns["kind"] ^ numbers.astype(np.uint32)
        found = [name.decode() for name in names.tolist() if name]
        self.meta["languages"] = sorted({*self.meta["languages"], *found}, key=str)

    def restore(self, rows: np.ndarray, earlier: Mapping[str, np.ndarray]) -> None:
        """Gives these rows what was measured of their audio earlier, in this process only."""
        for name in earlier.keys() & OF_THE_AUDIO:
            self.columns[name] = self.columns[name].copy()
            self.columns[name][rows] = earlier[name][rows]
        self.samples = self.columns["samples"]
        self.meta["fingerprint"] = fingerprint_of(self.columns)
        self._restored = {row: bool(self.samples[row]) for row in rows.tolist()}
