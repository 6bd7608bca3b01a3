"""Keeps a decoder's transcripts by their audio, with what they cost. Each batch is added as soon as it is done."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from asr_train.audio import reading
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import AudioRef
from asr_train.data.corpus import Corpus
from asr_train.storage import containers
from asr_train.storage.files import cache_folder, read_rows
from asr_train.storage.writing import writing


class Entry(NamedTuple):
    text: str
    seconds: float  # the clip's share of its batch's time
    memory: int  # the peak of the process until then, in bytes


class ClipKeys(NamedTuple):
    """Hashes of what a model is given for each row of a corpus that has audio."""

    own: dict[int, int]
    # The same with all clips of the corpus, for a row whose language is detected: the others have a say in that.
    in_corpus: dict[int, int]

    @classmethod
    @containers.in_order()
    def of(cls, corpus: Corpus) -> Self:
        hash_of = lru_cache(maxsize=256)(_hash_of_recording)  # many clips share one
        own = {}
        for row, utterance in enumerate(corpus.index):
            audio = utterance.audio
            if not (corpus.chosen[row] and corpus.index.samples[row]):
                continue
            recording = audio.place
            if not (audio.remote or audio.command):  # which are not fetched again, so the index's hash must do
                with suppress(reading.AudioError):  # decoding reports it
                    recording = hash_of(audio.whole())
            content = corpus.index.columns["content"][row]
            own[row] = derive_seed(recording, content, utterance.language, utterance.prompt, utterance.task)
        whole = derive_seed(*own.values())
        return cls(own, {row: derive_seed(key, whole) for row, key in own.items()})


def _hash_of_recording(audio: AudioRef) -> str:
    """A hash of all of its bytes. The index's samples only a few, which an edit may leave as they were."""
    with reading.opened(audio) as file:
        return hashlib.file_digest(file, "sha1").hexdigest()  # type: ignore[call-overload]


class TranscriptCache:
    """A file of JSON lines. One has facts about the decoder, or a batch's entries by their keys."""

    def __init__(self, decoder_key: int) -> None:
        self.path = Path(cache_folder(), "transcripts", f"{decoder_key:016x}.jsonl")
        with writing(self.path):
            self.path.parent.mkdir(0o700, exist_ok=True)
        self.lock = self.path.with_suffix(".lock")

    def read(self, all_keys: Sequence[ClipKeys]) -> tuple[dict[str, Any], list[dict[int, Entry]]]:
        """The decoder's facts, and for each corpus the entries that there are, by row."""
        facts: dict[str, Any] = {}
        entries: dict[int, Entry] = {}
        for line in read_rows(self.path):
            facts = line.get("facts", facts)
            entries |= {key: Entry(*entry) for key, *entry in line.get("clips", ())}
        found = []
        for keys in all_keys:
            both = [*keys.own.items(), *keys.in_corpus.items()]
            found.append({row: entries[key] for row, key in both if key in entries})
        return facts, found

    def add_facts(self, facts: dict[str, Any]) -> None:
        self._append({"facts": facts})

    def add(self, entries: Iterable[tuple[int, Entry]]) -> None:
        self._append({"clips": [[key, *entry] for key, entry in entries]})

    def clear(self) -> None:
        with writing(self.path):
            self.path.unlink(missing_ok=True)

    def _append(self, line: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(f"\n{json.dumps(line)}\n")  # the line before may have been cut short
