"""Runs commands of the asr_train on PYTHONPATH, each in a fork of one interpreter, which saves the imports.

Each line of standard input is a command's arguments as JSON. It is answered by a line with the status and the output.
The first line of output names the folder of the code.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import peft  # noqa: F401  (imported once, for all forks)

import asr_train
from asr_train.cli.main import main


def run(arguments, out, err):
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    main(arguments)


def answer(arguments):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = multiprocessing.get_context("fork").Process(target=run, args=(arguments, out, err))
        process.start()
        process.join()
        out.seek(0)
        err.seek(0)
        return {"status": process.exitcode, "out": out.read(), "err": err.read()}


if __name__ == "__main__":
    print(Path(asr_train.__file__).parents[1], flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
