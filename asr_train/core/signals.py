"""The signals that ask a run to save and stop."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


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
