"""Keeps a run's report.html current."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.report.run_log import read_run
from asr_train.storage.outputs import OutputFile
from asr_train.storage.run_files import REPORT, saved_steps

logger = logging.getLogger(__name__)

_MOST_TIME = 0.02  # the share of a run's time that may go into its report


class LiveReport:
    def __init__(self, folder: Path, is_wanted: bool) -> None:
        self.folder = folder
        self.is_wanted = is_wanted
        self._written = time.monotonic()
        self._seconds_to_write = 0.0

    def refresh(self, allowed_age: float) -> None:
        if time.monotonic() - self._written >= max(allowed_age, self._seconds_to_write / _MOST_TIME):
            self._write()

    def write_last(self, result: dict[str, Any]) -> None:
        """Writes the report for the last time. `result` is what result.json is about to say."""
        if self._write(result):
            logger.info("Report: %s", self.folder / REPORT)
        self.is_wanted = False

    def write_failed(self) -> None:
        with suppress(Exception):  # it may fail for the same cause, which is the one to tell
            self.write_last({"state": "failed", "step": max(saved_steps(self.folder), default=0)})

    def time_needed(self) -> float:
        """The seconds that the first report and the last take, as found by writing two."""
        started = time.monotonic()
        for _ in range(2):
            self._write()
        return time.monotonic() - started

    def _write(self, result: dict[str, Any] | None = None) -> bool:
        if not self.is_wanted:
            return False
        from asr_train.report.page import PAGE, write_shareable  # slow to import

        started = time.monotonic()
        try:
            log = read_run(str(self.folder))
            write_shareable(OutputFile(self.folder / REPORT, PAGE), [replace(log, result=result or log.result)])
        except UserError as error:
            logger.warning("The run is not harmed, but its report cannot be written: %s", error)
            self.is_wanted = False
        self._written = time.monotonic()
        self._seconds_to_write = self._written - started
        return self.is_wanted
