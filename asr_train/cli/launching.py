"""Running a command in several processes."""

import sys

from asr_train.core.signals import catching, heeded_signals
from asr_train.run.launcher import run_processes


def relaunch(arguments: list[str], processes: int) -> None:
    """Runs `asr-train ARGUMENTS` in that many processes, and exits with their status. Returns if one will do."""
    if processes > 1:
        with catching(heeded_signals(), lambda _: None, ignore_afterwards=True) as caught:
            sys.exit(run_processes(["asr_train.cli", *arguments], processes, caught))
