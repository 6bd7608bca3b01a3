"""Standard output and error that may be closed or lost at any time, without that being the end of the work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class ForgivingStream:
    """Drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.reader_has_gone = False

    def write(self, text: str) -> int:
        with self._forgiving():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            pass
        except OSError as error:
            self.reader_has_gone |= isinstance(error, BrokenPipeError)
            discard(self.stream)


def discard(stream: Any) -> None:
    """From now on, whatever is written to the stream goes nowhere."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def open_closed_streams() -> None:
    """After `>&-`, the next file to be opened would take the stream's number, and get what libraries print."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))


def a_reader_has_gone() -> bool:
    return any(isinstance(each, ForgivingStream) and each.reader_has_gone for each in (sys.stdout, sys.stderr))
