"""The command line's entry points, and how a command ends: its messages, its exit status, and streams that are lost.

Each command's module is imported only when it runs, so that the light ones answer at once.
"""

import argparse
import atexit
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from types import ModuleType
from typing import Any

import psutil

from asr_train.cli.arguments import command_parser, resume_parser, train_parser
from asr_train.cli.process import ask_for_huge_pages
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.core.signals import Signalled, stop_without_the_launcher
from asr_train.data.loading.workers import usable_cores

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    given = list(arguments)
    options = argparse.Namespace(arguments=given, launched="LOCAL_RANK" in os.environ)
    # These two mix settings and flags in any order, which argparse cannot do within a subcommand.
    if given[:1] == ["train"]:
        _run(train_parser(may_launch=True).parse_intermixed_args(given[1:], options))
    elif given[:1] == ["resume"]:
        _run(resume_parser().parse_intermixed_args(given[1:], options))
    else:
        _run(command_parser().parse_args(given, options))


def train_main(arguments: Sequence[str] | None = None) -> None:
    """Runs `train` for a launcher, which has started the processes itself."""
    _run(train_parser(may_launch=False).parse_intermixed_args(arguments))


def _run(options: argparse.Namespace) -> None:
    module, function = options.run.split(":")
    if module in ("train_command", "model_commands", "serve_command") and "LOCAL_RANK" not in os.environ:
        let_threads_sleep_on_busy_cores()
    if module != "serve_command":  # whose batches are small and alike, and quicker in blocks that are kept
        ask_for_huge_pages()
    atexit.register(gc.freeze)  # the process need not search its libraries for garbage before it ends
    guarded(lambda: getattr(import_quickly(module), function)(options))


def import_quickly(module: str) -> ModuleType:
    """Imports a module of the command line."""
    # Searching torch's million new objects for garbage, again and again, would take a fifth of the start.
    gc.disable()
    try:
        return importlib.import_module(f"asr_train.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


def let_threads_sleep_on_busy_cores() -> None:
    """Stops OpenMP's threads from spinning if too few cores are idle, where that is several times slower."""
    threads = min(psutil.cpu_count(logical=False) or 1, usable_cores())
    if os.environ.get("OMP_NUM_THREADS", "").isdigit():
        threads = int(os.environ["OMP_NUM_THREADS"])
    is_too_late = "torch" in sys.modules  # which reads the policy as it is imported
    if threads > 1 and not is_too_late and _idle_cores() < threads - 0.5:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _idle_cores() -> float:
    """Measures the idle share of the cores that this process may use, which under a scheduler are only a few."""
    loads = psutil.cpu_percent(0.1, percpu=True)
    if hasattr(os, "sched_getaffinity"):
        own = os.sched_getaffinity(0)
        loads = [load for core, load in enumerate(loads) if core in own]
    return sum(1 - load / 100 for load in loads)


def guarded(command: Callable[[], Any]) -> None:
    """Runs a command with its messages on the screen, and ends the process with its status unless that is 0."""
    _open_closed_streams()
    stop_without_the_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # results are data, whatever the locale
    stderr: Any = ForgivingStream(sys.stderr)
    with redirect_stderr(stderr), logging_to_screen():
        try:
            status = command()
            sys.stdout.flush()
        except UserError as error:
            logger.error("%s", error)
            status = error.status
        except Signalled as interrupt:
            status = interrupt.status
        except KeyboardInterrupt:
            status = 130
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            _discard(sys.stdout)
            status = 141
        except OSError as error:  # such as a full disk under standard output
            place = f"{error.filename}: " if error.filename else ""
            logger.error("%s%s.", place, error.strerror or error)
            ForgivingStream(sys.stdout).flush()
            status = 2
    if status:
        sys.exit(status)


class ForgivingStream:
    """A standard stream that drops what it cannot write, so that its loss is not the end of the work."""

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
            if isinstance(error, BrokenPipeError):
                self.reader_has_gone = True
            _discard(self.stream)


def a_reader_has_gone() -> bool:
    return any(isinstance(each, ForgivingStream) and each.reader_has_gone for each in (sys.stdout, sys.stderr))


def _discard(stream: Any) -> None:
    """Sends whatever is written to the stream from now on nowhere."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _open_closed_streams() -> None:
    """Fills the places of closed streams. After `>&-`, the next file to be opened would get what libraries print."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
