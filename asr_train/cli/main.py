"""The command line. Each command imports what it needs when it runs, so that the light ones answer at once."""

import argparse
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import Any

from asr_train.cli.arguments import command_parser, resume_parser, train_parser
from asr_train.cli.streams import ForgivingStream, discard, open_closed_streams
from asr_train.cli.threads import yield_to_other_programs
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.core.orphans import stop_without_the_launcher
from asr_train.core.signals import Signalled

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    options = argparse.Namespace(arguments=given, launched="LOCAL_RANK" in os.environ)
    # These two mix settings and flags in any order, which argparse cannot do within a subcommand.
    if given[:1] == ["train"]:
        _run(train_parser(may_launch=True).parse_intermixed_args(given[1:], options))
    elif given[:1] == ["resume"]:
        _run(resume_parser().parse_intermixed_args(given[1:], options))
    else:
        _run(command_parser().parse_args(given, options))


def train_main(arguments: Sequence[str] | None = None) -> None:
    """`train` for a launcher, which has started the processes itself."""
    _run(train_parser(may_launch=False).parse_intermixed_args(arguments))


def _run(options: argparse.Namespace) -> None:
    module, function = options.run.split(":")
    guarded(lambda: getattr(_import_command(module), function)(options))


def _import_command(module: str) -> Any:
    """Searching torch's million new objects for garbage, again and again, would take a fifth of the start."""
    if module in ("train_command", "decode_commands", "curation_commands"):
        yield_to_other_programs()
    gc.disable()
    try:
        return importlib.import_module(f"asr_train.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


def guarded(command: Callable[[], Any]) -> None:
    """Runs a command with its messages on the screen, and ends the process with its status unless that is 0."""
    open_closed_streams()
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
            status = 2
        except KeyboardInterrupt as interrupt:
            status = interrupt.status if isinstance(interrupt, Signalled) else 130
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            discard(sys.stdout)
            status = 141
        except OSError as error:  # such as a full disk under standard output
            logger.error("%s%s.", f"{error.filename}: " if error.filename else "", error.strerror or error)
            ForgivingStream(sys.stdout).flush()
            status = 2
    if status:
        sys.exit(status)
