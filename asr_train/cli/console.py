"""Where messages go: standard error, and in training also train.log."""

import logging
import sys
from pathlib import Path

_ROOT = logging.getLogger("asr_train")


class _Formatter(logging.Formatter):
    def __init__(self, rank: int, with_time: bool) -> None:
        super().__init__()
        self.origin, self.with_time = f"[rank {rank}] " if rank else "", with_time

    def format(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} " if self.with_time else ""
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{time}{self.origin}{level}{super().format(record)}"


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


def log_to_screen(rank: int = 0) -> None:
    for handler in _ROOT.handlers:
        handler.close()
    _ROOT.handlers, _ROOT.propagate = [], False
    _ROOT.setLevel(logging.WARNING if rank else logging.DEBUG)
    screen = _AboveTheBar(logging.INFO)
    screen.setFormatter(_Formatter(rank, with_time=False))
    _ROOT.addHandler(screen)


def log_to_file(path: Path, rank: int) -> None:
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Formatter(rank, with_time=True))
    _ROOT.addHandler(file)


def mute_shared_warnings(rank: int, muted: bool) -> None:
    """During set-up all ranks find the same things, and rank 0 says them."""
    if rank:
        _ROOT.setLevel(logging.ERROR if muted else logging.WARNING)


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.2f} hours" + (f" ({seconds:.1f} s)" if seconds < 360 else "")
