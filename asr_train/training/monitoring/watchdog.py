"""Ends a job in which a rank has hung or failed. A rank that waits in a collective cannot do that for itself."""

import faulthandler
import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from asr_train.storage.run_files import FAILURE
from asr_train.training.result import record_failure

logger = logging.getLogger(__name__)

_HANG_MARK = ".failure-is-a-hang"  # tells the other ranks to show their stacks too
_WAIT_MARK = ".waiting"  # changes while a rank waits for its audio, and so all others wait for that rank
_TICK_SECONDS = 0.25
_LONGEST_TICK = 1.0
_GRACE_SECONDS = 15  # for the main thread to notice a failure by itself, and finish a save in flight


class PeerFailed(Exception):
    """Another rank failed first, and this is its cause."""


def clear_failure(run: Path) -> None:
    for name in (FAILURE, _HANG_MARK, _WAIT_MARK):
        (run / name).unlink(missing_ok=True)


class Watchdog:
    """The first rank to fail writes its cause to a file, which tells the others, on any machine, to leave too."""

    def __init__(self, run: Path, rank: int, abort: Callable[[], None]) -> None:
        """`abort` is called from the watchdog's thread, once it has given up on this process."""
        self.failure_file = run / FAILURE
        self.hang_mark = run / _HANG_MARK
        self.rank = rank
        self.abort = abort
        self.run = run
        self._expected = (math.inf, "", "")
        self._elapsed = 0.0
        self._closed = Event()
        Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, activity: str, seconds: float, setting: str, times: int = 1) -> None:
        self._elapsed = 0.0
        self._expected = (times * seconds, activity, f"{setting}={seconds:g}")

    def excuse_all(self) -> None:
        """Starts every rank's time again, since this one is waiting on purpose."""
        self._elapsed = 0.0
        with suppress(OSError):
            (self.run / _WAIT_MARK).write_text(f"{self.rank} {time.time()}")

    def report_failure(self, cause: str) -> str | None:
        """Records a failure, or returns an earlier one, of which this one is then only a consequence."""
        try:
            with self.failure_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"Rank {self.rank}: {cause}")
        except FileExistsError:
            return self._failure()
        except OSError:  # the disk may be what failed
            pass
        record_failure(self.run, cause)
        return None

    def close(self) -> None:
        self._closed.set()

    def _failure(self) -> str | None:
        return _text_of(self.failure_file)

    def _watch(self) -> None:
        clock = time.monotonic()
        last_wait = None
        while not self._closed.wait(_TICK_SECONDS):
            # A tick that took long is time in which this process was suspended, which is no fault of the run.
            before = clock
            clock = time.monotonic()
            self._elapsed += min(clock - before, _LONGEST_TICK)
            wait = _text_of(self.run / _WAIT_MARK)
            if wait not in (None, last_wait):
                self._elapsed = 0.0
                last_wait = wait
            allowed, activity, setting = self._expected
            failure = self._failure()
            if self._elapsed > allowed or (failure and self.hang_mark.exists()):
                self._end_a_hang(activity, setting)
                return
            if failure and not self._closed.wait(_GRACE_SECONDS):
                logger.error("Stopping after a failure. %s", failure)
                self.abort()
                return

    def _end_a_hang(self, activity: str, setting: str) -> None:
        with suppress(OSError):
            self.hang_mark.touch()
        cause = f"made no progress during {activity} within {setting}. If it is only slow, raise that setting."
        logger.error("%s Its stacks:", self.report_failure(cause) or f"Rank {self.rank} {cause}")
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        time.sleep(1)  # for the other ranks to dump theirs before the launcher ends them
        self.abort()


def _text_of(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace") or None
    return None
