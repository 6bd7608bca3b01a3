"""Starts a job's processes on this machine, passes signals on to them, and ends as one process would.

torch's launcher kills its ranks 30 s after a signal, saved or not, and has a status of its own for every end.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from asr_train.core.signals import LAUNCHER
from asr_train.engine.launch import rank_environments

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 30  # after one has failed, for the others to finish a save in flight and end by themselves
_TICK_SECONDS = 0.05


def run_processes(
    arguments: list[str],
    count: int,
    signals: list[signal.Signals],
    environment: Mapping[str, str] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
    **popen: Any,
) -> int:
    """Runs `python -m ARGUMENTS`, and returns its status. What the caller adds to `signals` is sent to all."""
    shared = {**os.environ, **(environment or {}), LAUNCHER: str(os.getpid())}
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for own in rank_environments(count) if count > 1 else [{}]:
            processes.append(subprocess.Popen([sys.executable, "-m", *arguments], env=shared | own, **popen))
        statuses = _wait(processes, signals, meanwhile)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for rank, status in statuses.items():
        if status < 0 and -status not in signals:
            logger.error("Rank %d was killed: %s.", rank, signal.strsignal(-status))
    # A signal explains the others' failures, and so does a user's mistake. Their statuses are in that order.
    return max(map(_as_a_shell_says, statuses.values()))


def _wait(
    processes: list[subprocess.Popen[bytes]], signals: list[signal.Signals], meanwhile: Callable[[], None]
) -> dict[int, int]:
    """Waits until all have ended, or for a while after one has failed. Returns the statuses that there are."""
    sent = 0
    grace = float(_GRACE_SECONDS)
    while True:
        polled = [process.poll() for process in processes]
        if None not in polled or grace <= 0:
            return {rank: status for rank, status in enumerate(polled) if status is not None}
        for number in signals[sent:]:
            sent += 1
            for process in processes:
                process.send_signal(number)
        time.sleep(_TICK_SECONDS)
        if any(polled):
            grace -= _TICK_SECONDS
        meanwhile()


def _as_a_shell_says(status: int) -> int:
    if status < 0:  # the negative of the signal that killed the process
        return 128 - status
    return status
