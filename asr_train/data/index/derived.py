"""Indexes that are derived from another without reading audio: with other texts, or with parts of its clips."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem, Utterance
from asr_train.data.index.building import Measured, gap_between, row_values
from asr_train.data.index.table import COLUMNS, Index, decode_record, encode_record, fingerprint_of, line_at
from asr_train.storage.files import locked
from asr_train.storage.writing import new_folder

_TEXTS = "texts.jsonl"
_ENDS = "ends.npy"


class _Derived(Index):
    """It lives in a subfolder of its source, and has the same problems."""

    def __init__(self, source: Index, name: str, fingerprint: dict[str, str]) -> None:
        self._source = source
        self.columns = dict(source.columns)
        self.samples = source.samples
        self.meta = source.meta | {"fingerprint": fingerprint}
        self.home = source.home
        self.folder = source.folder / name
        self.targets = {}
        self._languages = None

    def as_given(self, row: int) -> Utterance:
        return self._source.as_given(row)

    def problems(self) -> Iterator[tuple[int, Problem]]:
        return self._source.problems()


class IndexWithTexts(_Derived):
    """The same rows with other texts."""

    def __init__(self, source: Index, texts: Iterable[str | None], key: str) -> None:
        """`texts` has one for each row. It is read only once for each `key`, a hash of how they are made."""
        fingerprint = source.meta["fingerprint"]
        transcripts = f"{derive_seed(fingerprint['transcripts'], key):016x}"
        super().__init__(source, f"texts-{key}", fingerprint | {"transcripts": transcripts})
        with locked(self.folder.with_suffix(".lock")):
            if not self.folder.exists():
                with new_folder(self.folder) as staged, (staged / _TEXTS).open("wb") as file:
                    sizes = (file.write(json.dumps(text).encode() + b"\n") for text in texts)
                    np.save(staged / _ENDS, np.fromiter(sizes, np.int64, len(source)).cumsum())
        self._ends = np.load(self.folder / _ENDS, "r")
        self._records = (self.folder / _TEXTS).open("rb", buffering=0)

    def _row(self, row: int) -> Utterance:
        return self._source[row]._replace(text=json.loads(line_at(self._records, self._ends, row)))

    def __iter__(self) -> Iterator[Utterance]:
        with (self.folder / _TEXTS).open("rb") as lines:
            for utterance, line in zip(self._source, lines, strict=True):
                yield utterance._replace(text=json.loads(line))


class IndexWithParts(_Derived):
    """Further rows, each of which is a part of a clip. They come last, so all other rows keep their numbers."""

    def __init__(self, source: Index, parts: Sequence[tuple[int, Utterance]]) -> None:
        """Each part comes with the row that it is cut from."""
        added = np.array(list(_values(source, parts)), np.int64)  # [parts, columns]
        columns = {}
        for (name, kind), values in zip(COLUMNS.items(), added.T, strict=True):
            columns[name] = np.concatenate([source.columns[name], values.astype(kind)])
        fingerprint = fingerprint_of(columns)
        fingerprint["transcripts"] = f"{derive_seed(source.meta['fingerprint'], fingerprint):016x}"
        super().__init__(source, f"parts-{fingerprint['transcripts']}", fingerprint)
        self.folder.mkdir(exist_ok=True)  # for its token counts
        self.columns = columns
        self.samples = columns["samples"]
        self._parts = [encode_record(part) for _, part in parts]

    def _row(self, row: int) -> Utterance:
        if row < len(self._source):
            return self._source[row]
        return self.as_given(row)

    def as_given(self, row: int) -> Utterance:
        if row < len(self._source):
            return self._source.as_given(row)
        return decode_record(self._parts[row - len(self._source)])

    def __iter__(self) -> Iterator[Utterance]:
        return chain(self._source, map(decode_record, self._parts))


def _values(source: Index, parts: Sequence[tuple[int, Utterance]]) -> Iterator[tuple[int, ...]]:
    before = AudioRef("")
    for row, part in parts:
        audio = part.audio
        assert audio.duration
        content = derive_seed(source.columns["content"][row], audio.start, audio.duration)
        measured = Measured(round(audio.duration * SAMPLE_RATE), content, int(source.columns["recording"][row]))
        yield row_values(part, 0, measured, gap_between(before, audio), is_untranscribed=False)
        before = audio
