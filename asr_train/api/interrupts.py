"""Ctrl-C and other signals during a call from Python: the run saves first, and then the signal acts as usual."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asr_train.core.signals import STOP_SIGNALS, catching
from asr_train.engine.launch import launched_processes


@contextmanager
def deferring_signals(note: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Calls `note` for the first signal, and raises that signal again at the end. A second Ctrl-C acts at once."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return

    def on_signal(number: signal.Signals) -> None:
        if caught.count(signal.SIGINT) > 1 and launched_processes() == 1:  # a launcher repeats its group's signals
            raise KeyboardInterrupt
        note(number)

    wanted = [each for each in STOP_SIGNALS if _would_stop_us(each)]
    with catching(wanted, on_signal) as caught:
        yield
    if caught:
        signal.raise_signal(caught[0])


def _would_stop_us(number: signal.Signals) -> bool:
    """A program may well use the rarer signals for something else."""
    handler = signal.getsignal(number)
    is_a_request = number in (signal.SIGINT, signal.SIGTERM) and handler not in (None, signal.SIG_IGN)
    return is_a_request or handler == signal.SIG_DFL
