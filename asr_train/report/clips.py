"""The clips that a page plays, either embedded in it or as files beside it."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile

from asr_train.audio import reading
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.storage.writing import writing

_MOST_SECONDS = 20.0
_SUFFIX = ".mpga"  # MP3's other suffix, so that a corpus whose folder holds the run does not gain these clips


def embedded_clip(fields: Sequence[Any], seconds: float = _MOST_SECONDS) -> str | None:
    """Returns the start of a clip as a data URL, or None if it cannot be read. `fields` are its `AudioRef`'s."""
    encoded = _as_mp3(fields, seconds)
    if encoded is None:
        return None
    return f"data:audio/mpeg;base64,{base64.b64encode(encoded).decode()}"


class ClipFolder:
    """A folder beside a page, with the clips that the page plays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._added: set[Path] = set()

    def add(self, fields: Sequence[Any]) -> str | None:
        """Writes the start of a clip, and returns its address for the page. None if it cannot be read."""
        path = self.folder / f"clip-{derive_seed(*fields):016x}{_SUFFIX}"
        if path not in self._added:
            encoded = _as_mp3(fields, _MOST_SECONDS)
            if encoded is None:
                return None
            with writing(path):
                path.write_bytes(encoded)
            self._added.add(path)
        return f"{self.folder.name}/{path.name}"

    def remove_others(self) -> None:
        """Removes the clips of earlier pages."""
        with writing(self.folder):
            for path in set(self.folder.glob(f"clip-{'[0-9a-f]' * 16}{_SUFFIX}")) - self._added:
                path.unlink(missing_ok=True)


def _as_mp3(fields: Sequence[Any], seconds: float) -> bytes | None:
    ref = AudioRef(*fields)
    if ref.command:  # a page is no reason to run a shell
        return None
    try:
        samples = reading.load(ref._replace(duration=min(ref.duration or seconds, seconds)))
    except reading.AudioError:
        return None
    encoded = io.BytesIO()
    soundfile.write(encoded, samples.clip(-1, 1), SAMPLE_RATE, format="MP3")
    return encoded.getvalue()
