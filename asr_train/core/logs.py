"""Where messages go: standard error, and in training also train.log."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = logging.getLogger("asr_train")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would act on, apart from tabs and line feeds


class _Formatter(logging.Formatter):
    def __init__(self, rank: int, with_time: bool) -> None:
        super().__init__()
        self.rank = rank
        self.with_time = with_time

    def format(self, record: logging.LogRecord) -> str:
        parts = []
        if self.with_time:
            parts.append(self.formatTime(record, "%Y-%m-%d %H:%M:%S"))
        if self.rank:
            parts.append(f"[rank {self.rank}]")
        if record.levelno >= logging.WARNING:
            parts.append(f"{record.levelname.lower()}:")
        parts.append(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", super().format(record)))
        return " ".join(parts)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


class _LogFile(logging.FileHandler):
    """A full disk is reported by the save that it stops, not with a traceback for every message."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to_screen() -> Iterator[None]:
    """Our messages on standard error. Afterwards our logger is as it was, and its log files are closed."""
    rank = int(os.environ.get("RANK", 0))
    handlers = list(_ROOT.handlers)
    propagate = _ROOT.propagate
    level = _ROOT.level
    screen = _AboveTheBar(logging.INFO)
    screen.setFormatter(_Formatter(rank, with_time=False))
    _ROOT.addHandler(screen)
    _ROOT.setLevel(logging.WARNING if rank else logging.DEBUG)
    _ROOT.propagate = False
    try:
        yield
    finally:
        for added in set(_ROOT.handlers).difference(handlers):
            _ROOT.removeHandler(added)
            added.close()
        _ROOT.setLevel(level)
        _ROOT.propagate = propagate


def log_to_file(path: Path, rank: int) -> None:
    file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Formatter(rank, with_time=True))
    _ROOT.addHandler(file)


def mute_shared_warnings(rank: int, muted: bool) -> None:
    """During set-up all ranks find the same things, and rank 0 says them."""
    if rank:
        _ROOT.setLevel(logging.ERROR if muted else logging.WARNING)
