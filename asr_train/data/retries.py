"""Waits for audio that was readable when it was indexed, so that an outage changes no result."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from asr_train.audio.reading import Unavailable
from asr_train.core.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 120.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0


class Outage(UserError):
    """The audio did not come back in time."""


@dataclass
class RetryPolicy:
    seconds: float = RETRY_SECONDS
    remedy: str = "Restore it, then run the command again"
    skips_missing: bool = False  # whether audio that does not come back is given up, rather than the work
    gone: set[str] = field(default_factory=set)  # the paths that are given up, and so are not waited for
    while_waiting: Callable[[], None] = lambda: None  # is called four times a second, and may raise to break off
    subject: str = "audio that was there before"

    def until_available(self, read: Callable[[], T]) -> T:
        """Calls `read` until it raises no `Unavailable`, or one for a path that is gone."""
        waited = 0.0
        pause = _FIRST_PAUSE
        while True:
            try:
                result = read()
            except Unavailable as error:
                if error.path in self.gone:
                    raise
                if waited >= self.seconds:
                    self._give_up(error)
                    continue
                if not waited:
                    logger.warning("Waiting for up to %g s for %s (%s).", self.seconds, self.subject, error)
            else:
                if 0 < waited < self.seconds:
                    logger.warning("Reading works again after %.0f s.", waited)
                return result
            until = min(waited + pause, self.seconds)
            pause = min(2 * pause, _LONGEST_PAUSE)
            while waited < until:  # sleeps are counted, not the clock, which runs on while a job is suspended
                self.while_waiting()
                time.sleep(_FIRST_PAUSE)
                waited += _FIRST_PAUSE

    def through_disk_faults(self, read: Callable[[], T]) -> T:
        """A file that is missing or forbidden is a fact about the data. A failing disk is not, so it is waited for."""

        def attempt() -> T | Unavailable:
            try:
                return read()
            except Unavailable as error:
                if error.is_disk_fault:
                    raise
                return error

        result = self.until_available(attempt)
        if isinstance(result, Unavailable):
            raise result
        return result

    def _give_up(self, error: Unavailable) -> None:
        if not self.skips_missing:
            raise Outage(
                f"{self.subject.capitalize()} has not come back in {self.seconds:g} s ({error}). {self.remedy}."
            ) from error
        logger.warning("data.skip_missing=true, so the run goes on without it: %s.", error)
        self.gone.add(error.path)
