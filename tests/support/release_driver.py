"""Runs commands of the asr_train on PYTHONPATH, each in a fork of one interpreter: release_driver.py COMMANDS.json

Each command is a list of arguments and the file that gets its standard output.
"""

import contextlib
import json
import multiprocessing
import sys
from pathlib import Path

import peft  # noqa: F401  (imported once, for all forks)

import asr_train.cli.train_command
from asr_train.cli.main import main


def run(arguments, output):
    with Path(output).open("w") as file, contextlib.redirect_stdout(file):
        main(arguments)


if __name__ == "__main__":
    print(Path(asr_train.__file__).parents[1])
    for arguments, output in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(arguments, output))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{arguments} failed")
