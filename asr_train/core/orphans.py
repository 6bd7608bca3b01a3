"""A process that a launcher has started stops when that launcher is gone, rather than work on where nobody sees it."""

import os
import signal
import time
from threading import Thread

LAUNCHER = "ASR_TRAIN_LAUNCHER"  # our own launcher's process ID
_OF_OTHER_LAUNCHERS = {"TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_MODE"}


def stop_without_the_launcher() -> None:
    ours = os.environ.pop(LAUNCHER, None)
    if ours or _OF_OTHER_LAUNCHERS & os.environ.keys():
        Thread(target=_watch, args=[int(ours or os.getppid())], name="launcher", daemon=True).start()


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)
