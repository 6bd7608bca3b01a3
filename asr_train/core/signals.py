"""The signals that ask a run to save and stop."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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
        for each, handler in before.items():
            signal.signal(each, signal.SIG_IGN if caught and ignore_afterwards else handler)
