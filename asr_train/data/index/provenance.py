"""The index's columns that tell where a clip comes from and what is said in it, by which data are divided."""

import re
from functools import lru_cache
from typing import NamedTuple

from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.text.scripts import mixed_units

_hash_of_place = lru_cache(maxsize=1)(derive_seed)  # the segments of a recording follow each other
_PUNCTUATION = re.compile(r"[^\w\s]")
_LATEST_MS = 2**31 - 1
_SHORTEST_MS = 25  # also for a clip that cannot be read, so that it overlaps itself


class Provenance(NamedTuple):
    """One row's values, in the order of the index's columns."""

    place: int
    recording: int
    start_ms: int
    stop_ms: int
    sentence: int
    words: int


def provenance(utterance: Utterance, samples: int, file_hash: int) -> Provenance:
    """`file_hash` is of the whole recording's bytes, or 0 if they were not read."""
    audio = utterance.audio
    place = _hash_of_place(audio.path, audio.offset, audio.member, audio.column, audio.row_group, audio.row)
    start = round(1000 * audio.start * audio.speed)
    length = max(round(1000 * samples / SAMPLE_RATE * audio.speed), _SHORTEST_MS)
    words = mixed_units(_PUNCTUATION.sub("", (utterance.text or "").casefold()))
    return Provenance(
        place=place,
        recording=file_hash or place,
        start_ms=min(max(start, 0), _LATEST_MS),
        stop_ms=min(max(start, 0) + length, _LATEST_MS),
        sentence=derive_seed(" ".join(words)),
        words=len(words),
    )
