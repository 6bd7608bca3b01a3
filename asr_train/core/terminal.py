"""Whether progress bars would be seen."""

import os
import sys
from pathlib import Path


def on_terminal() -> bool:
    """For one process, `accelerate launch` passes standard error through a pipe, so the launcher's own counts."""
    if sys.stderr.isatty():
        return True
    launchers = Path(f"/proc/{os.getppid()}/fd/2")
    return "ACCELERATE_DYNAMO_MODE" in os.environ and os.path.realpath(launchers).startswith(("/dev/pts/", "/dev/tty"))
