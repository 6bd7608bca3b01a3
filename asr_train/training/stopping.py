"""A request to save and stop. It is only noted here, and the loop acts on it between two steps."""

import math
import time


class StopRequest:
    def __init__(self, max_minutes: float | None = None) -> None:
        """The time limit counts from now."""
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._reason: str | None = None

    def request(self, reason: str) -> None:
        """May be called from a signal handler or from another thread."""
        self._reason = reason

    @property
    def reason(self) -> str | None:
        return self._reason or ("train.max_minutes" if time.monotonic() > self._deadline else None)
