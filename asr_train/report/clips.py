"""The clips that a page plays, embedded in it, as files beside it, or from their own files."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import soundfile

from asr_train.audio import reading
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.storage.writing import writing

_MOST_SECONDS = 20.0
_FOR_BROWSERS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".webm")
_SUFFIX = ".mpga"  # MP3's other suffix, so that a corpus whose folder holds the run does not gain these clips


def embedded_clip(fields: Sequence[Any], seconds: float = _MOST_SECONDS) -> str | None:
    """Returns the start of a clip as a data URL, or None if it cannot be read. `fields` are its `AudioRef`'s."""
    encoded = _as_mp3(fields, seconds)
    if encoded is None:
        return None
    return f"data:audio/mpeg;base64,{base64.b64encode(encoded).decode()}"


def linked_clip(audio: AudioRef, folder: Path) -> str | None:
    """Returns a clip's address for a page in `folder`, or None unless a browser can play it from its own file."""
    is_a_file = not (audio.remote or audio.command or audio.offset is not None or audio.is_changed)
    if not is_a_file or audio.channel is not None or Path(audio.path).suffix.lower() not in _FOR_BROWSERS:
        return None
    address = f"./{quote(os.fsencode(os.path.relpath(audio.path, folder)))}"
    if audio.duration:
        return f"{address}#t={audio.start:.3f},{audio.start + audio.duration:.3f}"
    if audio.start:
        return f"{address}#t={audio.start:.3f}"
    return address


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
