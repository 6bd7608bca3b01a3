"""An uploaded recording, which lies in a private temporary file for as long as its request runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import IO

import numpy as np

from asr_train.audio import reading
from asr_train.audio.open_tracks import close_tracks
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Reason
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.serving.limits import Limits, Refusal

_SHORT = 30  # seconds


class Upload:
    def __init__(self, copy: IO[bytes]) -> None:
        self._copy = copy
        self.audio = AudioRef(copy.name)

    def read(self, source: IO[bytes], limits: Limits) -> np.ndarray | None:
        """Returns the samples of a short clip. Of a long one, it only checks the length."""
        shutil.copyfileobj(source, self._copy)
        self._copy.flush()
        samples = reading.load(self.audio._replace(duration=_SHORT + 1))
        if len(samples) < SHORTEST_SAMPLES:
            raise Refusal("The audio is under 0.025 s, which is too short to transcribe.", "file")
        is_short = len(samples) <= _SHORT * SAMPLE_RATE
        most = 60 * limits.max_minutes
        if len(samples) > most * SAMPLE_RATE or (not is_short and self._goes_on_after(most)):
            raise Refusal(f"The audio may last {limits.max_minutes:g} minutes. Cut it.", "file", 413)
        return samples if is_short else None

    def _goes_on_after(self, seconds: float) -> bool:
        """A header may lie, and a small file may hold days. So this decodes, but no further than it must."""
        try:
            reading.read(self.audio._replace(start=seconds, duration=0.1))
        except reading.AudioError as error:
            if error.reason == Reason.EMPTY_AUDIO:
                return False
            raise
        return True


@contextmanager
def temporary_upload() -> Iterator[Upload]:
    """No message that leaves this names the file's place."""
    with NamedTemporaryFile(prefix="asr-train-") as copy:
        try:
            yield Upload(copy)
        except Refusal:
            raise
        except (reading.AudioError, UserError) as error:
            raise Refusal(f"{error}".replace(copy.name, "the file"), "file") from None
        finally:
            copy.close()
            close_tracks(copy.name)
