"""Waits for data that cannot be read at present, so that an outage changes no result."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from asr_train.core.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 120.0
_TICK = 0.25  # seconds, which is also the first pause
_LONGEST_PAUSE = 8.0
_LONGEST_ATTEMPT = 60.0  # that is counted, since the clock runs on while a job is suspended
RATE_LIMIT_SECONDS = 900.0  # in all, which is three of the Hub's windows


class TransientError(Exception):
    """The bytes at a path cannot be had at present. That may pass, unlike a fault in the bytes."""

    pause = 0.0  # the seconds for which a store that limits its rate has asked

    def __init__(self, message: str, path: str = "", is_disk_fault: bool = False) -> None:
        super().__init__(message)
        self.path = path
        self.is_disk_fault = is_disk_fault


class Outage(UserError):
    """The data did not come back in time."""


@dataclass
class RetryPolicy:
    """How long a read is repeated, and what happens if it never succeeds."""

    seconds: float = RETRY_SECONDS
    remedy: str = "Restore it, then run the command again"
    skips_missing: bool = False  # whether audio that does not come back is given up, rather than the work
    gone: set[str] = field(default_factory=set)  # the paths that are given up, and so are not waited for
    while_waiting: Callable[[], None] = lambda: None  # is called four times a second, and may raise to break off
    subject: str = "audio that was there before"

    def until_available(self, read: Callable[[], T]) -> T:
        """Calls `read` until it raises no `TransientError`, or one for a path that is gone."""
        waited = 0.0
        held_back = 0.0  # by a limit on the rate, which is no outage
        pause = _TICK
        while True:
            began = time.monotonic()
            try:
                result = read()
            except TransientError as error:
                if error.path in self.gone:
                    raise
                if error.pause:
                    held_back += error.pause
                    self._heed_the_rate_limit(error, held_back)
                    continue
                if waited >= self.seconds:
                    self._give_up(error)
                    continue
                if not waited:
                    logger.warning("Waiting for up to %g s for %s (%s).", self.seconds, self.subject, error)
                waited += min(time.monotonic() - began, _LONGEST_ATTEMPT)
            else:
                if 0 < waited < self.seconds:
                    logger.warning("Reading works again after %.0f s.", waited)
                return result
            waited += self._sleep(min(pause, self.seconds - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _sleep(self, seconds: float) -> float:
        ticks = math.ceil(max(seconds, 0) / _TICK)
        for _ in range(ticks):
            self.while_waiting()
            time.sleep(_TICK)
        return ticks * _TICK

    def _heed_the_rate_limit(self, error: TransientError, in_all: float) -> None:
        if in_all > RATE_LIMIT_SECONDS:
            raise Outage(
                f"The store would hold this back for over {RATE_LIMIT_SECONDS:g} s ({error}). Log in to it for a "
                "higher limit, or download the data, and run the command again."
            ) from error
        logger.warning("Waiting for %g s (%s).", error.pause, error)
        self._sleep(error.pause)

    def through_disk_faults(self, read: Callable[[], T]) -> T:
        """Calls `read`, and waits only for a failing disk or store. A file that is missing is a fact about the data."""

        def attempt() -> T | TransientError:
            try:
                return read()
            except TransientError as error:
                if error.is_disk_fault:
                    raise
                return error

        result = self.until_available(attempt)
        if isinstance(result, TransientError):
            raise result
        return result

    def _give_up(self, error: TransientError) -> None:
        if not self.skips_missing:
            raise Outage(
                f"{self.subject.capitalize()} has not come back in {self.seconds:g} s ({error}). {self.remedy}."
            ) from error
        logger.warning("data.skip_missing=true, so the run goes on without it: %s.", error)
        self.gone.add(error.path)
