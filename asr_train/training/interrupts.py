"""Requests to stop: signals and the time limit. They are only noted here; the loop acts at a step boundary."""

import signal
import time
from types import FrameType
from typing import Any

import psutil

from asr_train.data.loader import STOP_SIGNALS


class StopRequests:
    def __init__(self, max_minutes: float | None) -> None:
        age = time.time() - psutil.Process().create_time()
        self._deadline = max_minutes and time.monotonic() - age + 60 * max_minutes
        self._signal: str | None = None
        self._previous: dict[int, Any] = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    @property
    def reason(self) -> str | None:
        out_of_time = self._deadline and time.monotonic() > self._deadline
        return self._signal or ("train.max_minutes" if out_of_time else None)

    def close(self) -> None:
        """A launcher passes on a signal that its group already got, so after one, more are still ignored."""
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if self._signal else handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
