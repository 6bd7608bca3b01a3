"""The stamps of the audio files that an index has read, by which it is known to be out of date."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from asr_train.data.loading.workers import map_chunks
from asr_train.storage.files import file_stamp
from asr_train.storage.store_view import StoreView

# Each line maps a few hundred paths to their stamps.
LOCAL_STAMPS = "local-stamps.jsonl"
REMOTE_STAMPS = "remote-stamps.jsonl"
_LINES_FOR_A_WORKER = 64


def stamps_line(stamps: Mapping[str, int | None]) -> bytes:
    if not stamps:
        return b""
    return json.dumps(stamps).encode() + b"\n"


def has_audio_changed(folder: Path, view: StoreView) -> bool:
    """Whether any audio file of the index in this folder has been changed, removed or added since it was read."""
    with (
        (folder / LOCAL_STAMPS).open("rb") as lines,
        closing(map_chunks(_has_a_file_changed, lines, _LINES_FOR_A_WORKER)) as results,
    ):
        if any(results):
            return True
    with (folder / REMOTE_STAMPS).open("rb") as lines:
        for stamps in map(json.loads, lines):
            if any(now not in (None, stamps[url]) for url, now in view.stamps(stamps).items()):
                return True
    return False


def _has_a_file_changed(lines: list[bytes]) -> bool:
    return any(list(map(file_stamp, stamps)) != list(stamps.values()) for stamps in map(json.loads, lines))
