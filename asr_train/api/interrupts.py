"""Ctrl-C and SIGTERM during a call from Python: the run saves first, and then the signal acts as it always does."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asr_train.core import private_apis
from asr_train.core.signals import catching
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

    wanted = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) not in (None, signal.SIG_IGN)]
    with catching(wanted, on_signal) as caught:
        yield
    if caught:
        signal.raise_signal(caught[0])


@contextmanager
def restoring_child_signal() -> Iterator[None]:
    """torch's loader sets a handler for SIGCHLD when it first starts workers, and never removes it."""
    handler = signal.getsignal(signal.SIGCHLD)
    with private_apis.restoring_loader_signal_flag():
        try:
            yield
        finally:
            if handler is not None and signal.getsignal(signal.SIGCHLD) != handler:
                signal.signal(signal.SIGCHLD, handler)
