"""A request to save and stop. It is only noted here, and the loop acts on it between two steps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _BrokenOff(Exception):
    pass


class StopRequest:
    def __init__(self, max_minutes: float | None = None) -> None:
        """The time limit counts from now."""
        deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._conditions: dict[str, Callable[[], bool]] = {"train.max_minutes": lambda: time.monotonic() > deadline}
        self._reason: str | None = None
        self.error: Exception | None = None  # to be raised once the run is saved

    def request(self, reason: str) -> None:
        """Asks the run to stop. A signal handler or another thread may call it."""
        self._reason = reason

    def request_when(self, reason: str, condition: Callable[[], bool]) -> None:
        self._conditions[reason] = condition

    def lift_time_limit(self) -> None:
        del self._conditions["train.max_minutes"]

    @property
    def reason(self) -> str | None:
        if self._reason:
            return self._reason
        return next((reason for reason, holds in self._conditions.items() if holds()), None)

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Turns an error into a request, so that all ranks save and stop. The work must not change the weights."""
        try:
            yield
        except _BrokenOff:
            pass
        except Exception as error:
            self.error = self.error or error
            self._reason = "an error"

    def break_off_if_asked(self) -> None:
        """Ends a wait within `deferring_errors`, if the run is to stop."""
        if self.reason:
            raise _BrokenOff
