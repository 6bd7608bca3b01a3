"""Running a command in several processes."""

import os
import sys

from asr_train.engine.launch import launcher_command


def relaunch(arguments: list[str], processes: int) -> None:
    """Replaces this process by a launcher of `asr-train ARGUMENTS`. Returns if one process will do."""
    if processes > 1:
        os.execv(sys.executable, launcher_command("asr_train.cli", arguments, processes))
