"""The signals that ask a run to save and stop."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Thread
from types import FrameType

STOP_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
LAUNCHER = "ASR_TRAIN_LAUNCHER"  # our own launcher's process ID
_OF_OTHER_LAUNCHERS = {"TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_MODE"}


class Signalled(KeyboardInterrupt):
    """A signal has come while there was nothing to save."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(number.name)
        self.status = 128 + number


def heeded_signals() -> list[signal.Signals]:
    """Under `nohup`, a terminal that closes is to stop nothing."""
    return [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def catching(
    signals: Iterable[signal.Signals], note: Callable[[signal.Signals], None], ignore_afterwards: bool = False
) -> Iterator[list[signal.Signals]]:
    """Calls `note` in place of each signal's handler, and yields the list of those caught.

    Then the handlers are put back, unless `ignore_afterwards` is true and a signal has come.
    """
    caught: list[signal.Signals] = []

    def handle(number: int, _frame: FrameType | None) -> None:
        caught.append(signal.Signals(number))
        note(caught[-1])

    before = {each: signal.signal(each, handle) for each in signals}
    try:
        yield caught
    finally:
        if caught and ignore_afterwards:
            before = dict.fromkeys(before, signal.SIG_IGN)
        for each, handler in before.items():
            signal.signal(each, handler)


def stop_without_the_launcher() -> None:
    """Has this process stop when its launcher is gone, rather than work on where nobody sees it."""
    ours = os.environ.pop(LAUNCHER, None)
    if ours or _OF_OTHER_LAUNCHERS & os.environ.keys():
        Thread(target=_watch_the_launcher, args=[int(ours or os.getppid())], name="launcher", daemon=True).start()


def _watch_the_launcher(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)
