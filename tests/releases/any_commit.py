"""Runs the code of any commit beside the checkout's."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class CommandFailed(Exception):
    pass


def unpack_commit(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True)
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@contextmanager
def commands_of(code, cwd, cache):
    """A function that runs `asr-train ARGUMENTS` in `cwd` with the folder `code`, and returns the output."""
    variables = {
        "PYTHONPATH": str(code),
        "ASR_TRAIN_CACHE": str(cache),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    server = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("command_server.py")],
        cwd=cwd,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def run(*arguments):
        arguments = [str(each) for each in arguments]
        print(json.dumps(arguments), file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline())
        if answer["status"]:
            raise CommandFailed(f"asr-train {' '.join(arguments)}\n{answer['err'][-3000:]}")
        return answer["out"]

    with server:
        imported = server.stdout.readline().strip()
        if imported != str(code):
            raise CommandFailed(f"Python imported asr_train from '{imported}', and not from {code}.")
        yield run
