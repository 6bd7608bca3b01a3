"""Whether somebody is watching standard error, so that a progress bar is worth drawing."""

import os
import sys
from pathlib import Path

RELAYED_TO_SCREEN = "ASR_TRAIN_PROGRESS_BAR"  # set by a parent process that passes our output on to a screen


def shows_progress() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    if sys.stderr.isatty() or in_notebook or RELAYED_TO_SCREEN in os.environ:
        return True
    # With one process, `accelerate launch` passes our standard error through a pipe, so its own is what counts.
    launchers = Path(f"/proc/{os.getppid()}/fd/2")
    return "ACCELERATE_DYNAMO_MODE" in os.environ and os.path.realpath(launchers).startswith(("/dev/pts/", "/dev/tty"))
