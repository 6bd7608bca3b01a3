"""The command line. Each command imports what it needs when it runs, so that the light ones answer at once."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from asr_train.cli import console
from asr_train.core.errors import UserError

logger = logging.getLogger(__name__)

_DATA = "a manifest, folder or shard list in any known format"
_MODEL = "a model folder, a checkpoint, a run folder, or a Hugging Face name"


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    if given[:1] == ["train"]:
        train_main(given[1:], may_launch=True)
        return
    options = _parser().parse_args(given)
    module, function = options.run.split(":")
    _guarded(lambda: getattr(importlib.import_module(f"asr_train.cli.{module}"), function)(options))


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
        parser.add_argument("--processes", type=_positive(int), help="how many to start (default: one for each GPU)")
    options = parser.parse_intermixed_args(arguments)
    _guarded(lambda: importlib.import_module("asr_train.cli.train_command").run(options))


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


def _positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asr-train", description="Train and use speech recognisers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, on every local GPU")

    def command(name: str, run: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(run=run)
        reading = sub.add_argument_group("reading data")
        reading.add_argument("--format", help="the manifest's format (default: recognised by content)")
        reading.add_argument("--audio-root", metavar="FOLDER", help="where the audio is now, if it was moved")
        reading.add_argument("--channel", type=int, choices=range(64), metavar="N", help="from 0 (default: mix all)")
        reading.add_argument("--allow-commands", action="store_true", help="run shell commands that give audio")
        return sub

    check = command("check", "data_commands:check", "find the flaws in data before training")
    check.add_argument("data", nargs="+", metavar="DATA", help=_DATA)
    check.add_argument("--model", help=f"also check the transcripts against {_MODEL}")
    check.add_argument("--quick", action="store_true", help="do not decode the audio to find silence and clipping")

    listing = command("list", "data_commands:list_utterances", "print the utterances as read, as a manifest")
    listing.add_argument("data", metavar="DATA", help=_DATA)

    pack = command("pack", "data_commands:pack", "write indexed tar shards")
    pack.add_argument("data", metavar="DATA", help=_DATA)
    pack.add_argument("out", metavar="OUT", help="a new folder")
    pack.add_argument("--shard-size", type=_positive(int), default=1000, help="utterances in a shard (default: 1000)")
    pack.add_argument("--skip-unusable", action="store_true", help="leave out unusable utterances instead of stopping")

    transcribe = command("transcribe", "model_commands:transcribe", "print ID<TAB>text for each utterance")
    transcribe.add_argument("model", metavar="MODEL", help=_MODEL)
    transcribe.add_argument("data", nargs="+", metavar="INPUT", help=f"an audio file, or {_DATA}")

    evaluate = command("evaluate", "model_commands:evaluate", "transcribe and score")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("data", metavar="DATA", help=_DATA)
    evaluate.add_argument("--hypotheses", metavar="FILE", help="also write the transcripts here")

    evaluate.add_argument("--normalise", action="store_true", help="score without case and punctuation")
    transcribe.set_defaults(normalise=False)

    for sub in (transcribe, evaluate):
        sub.add_argument("--language", help="for Whisper, where the data name none (default: detect it)")
        sub.add_argument("--batch-seconds", type=_positive(float), default=120, help="audio in a batch (default: 120)")
        sub.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    for sub in (check, evaluate):
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
    for sub in (check, transcribe, evaluate):
        sub.add_argument("--trust-code", action="store_true", help="import the user's own class that a model names")
    return parser
