"""The job that the fault drill disturbs: `asr-train train` with its own launcher, and a reader of its output."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from ranks import start_ranks

from asr_train.cli.main import main


def _command(arguments: list[str], output: Connection) -> None:
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    main(arguments)


class Command:
    """`asr-train ARGUMENTS | cat >> LOG`, in a process group of its own."""

    def __init__(self, log: Path, *arguments: object) -> None:
        reading, writing = multiprocessing.Pipe(duplex=False)
        with reading, writing, log.open("a") as file:
            self.reader = subprocess.Popen(["cat"], stdin=reading.fileno(), stdout=file)
            (self.process,) = start_ranks(1, _command, [str(each) for each in arguments], writing)

    def wait(self) -> int | None:
        """Until no process holds the pipe any more, so also for any orphan."""
        self.process.join(600)
        self.reader.wait(60)
        return self.process.exitcode


class Job(Command):
    def __init__(self, run: Path, *arguments: object) -> None:
        self.run, self.log = run, run.with_suffix(".txt")
        self.start = self.log.stat().st_size if self.log.exists() else 0
        super().__init__(self.log, "train", *arguments, f"output_dir={run}")

    def ranks(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()

    def signal_all(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def output(self) -> str:
        with self.log.open("rb") as file:
            file.seek(self.start)
            return file.read().decode(errors="replace")

    def step(self) -> int:
        """The last one that this job has shown, or 0."""
        return max(map(int, re.findall(r"^step (\d+)/", self.output(), re.MULTILINE)), default=0)

    def wait_until(self, condition: Callable[[], object], pause: float = 0.01) -> None:
        while not condition():
            if not self.process.is_alive():
                raise SystemExit(f"The job ended unasked:\n{self.output()[-3000:]}")
            time.sleep(pause)
