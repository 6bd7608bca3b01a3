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

from asr_train.core.orphans import LAUNCHER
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
        sent = 0
        grace = float(_GRACE_SECONDS)
        while None in (statuses := [process.poll() for process in processes]) and grace > 0:
            for number in signals[sent:]:
                sent += 1
                for process in processes:
                    process.send_signal(number)
            time.sleep(_TICK_SECONDS)
            grace -= _TICK_SECONDS * any(statuses)
            meanwhile()
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for rank, status in enumerate(statuses):
        if status and status < 0 and -status not in signals:
            logger.error("Rank %d was killed: %s.", rank, signal.strsignal(-status))
    # A signal explains the others' failures, and so does a user's mistake. Their statuses are in that order.
    return max(128 - status if status < 0 else status for status in statuses if status is not None)
