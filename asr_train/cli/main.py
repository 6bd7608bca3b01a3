"""The command line. Each command imports what it needs when it runs, so that the light ones answer at once."""

import argparse
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from asr_train.cli import console
from asr_train.cli.arguments import command_parser, positive
from asr_train.core.errors import UserError

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    if given[:1] == ["train"]:
        train_main(given[1:], may_launch=True)
        return
    options = command_parser().parse_args(
        given, argparse.Namespace(arguments=given, launched="LOCAL_RANK" in os.environ)
    )
    module, function = options.run.split(":")
    _guarded(lambda: getattr(_import_command(module), function)(options))


def train_main(arguments: Sequence[str] | None = None, may_launch: bool = False) -> None:
    parser = argparse.ArgumentParser(
        prog="asr-train train" if may_launch else None,
        description="Train a recogniser. Running the same command again resumes.",
        epilog="example: +exp=tiny data.train=train.jsonl data.valid=valid.jsonl output_dir=exp/first",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, and +exp=NAME for an experiment")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own exp/NAME.yaml files")
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config and exit")
    if may_launch:
        parser.add_argument("--processes", type=positive(int), help="how many to start (default: one for each GPU)")
    options = parser.parse_intermixed_args(arguments)
    _guarded(lambda: _import_command("train_command").run(options))


def _import_command(module: str) -> Any:
    """Searching torch's million new objects for garbage, again and again, would take a fifth of the start."""
    gc.disable()
    try:
        return importlib.import_module(f"asr_train.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


def _guarded(command: Callable[[], Any]) -> None:
    console.log_to_screen(int(os.environ.get("RANK", 0)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # results are data, whatever the locale
    try:
        status = command()
        sys.stdout.flush()
    except UserError as error:
        logger.error("%s", error)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    if status:
        sys.exit(status)
