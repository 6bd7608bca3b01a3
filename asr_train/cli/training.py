"""Runs a job of `train` or `resume`: its launch, its signals, and how a failure is shown."""

import logging
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from asr_train.cli.main import ForgivingStream, a_reader_has_gone
from asr_train.cli.process import keep_freed_memory, relaunch, return_freed_memory
from asr_train.config.job import Job
from asr_train.core.errors import UserError
from asr_train.core.signals import Signalled, catching, heeded_signals
from asr_train.engine.launch import launched_processes, launched_rank, processes_to_launch, wants_cpu
from asr_train.engine.ranks import close_process_group
from asr_train.run import train as running
from asr_train.scoring.results import incompleteness
from asr_train.training.monitoring.watchdog import PeerFailed
from asr_train.training.result import incomplete_scores, read_result
from asr_train.training.stopping import StopRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")


def start(job: Job, options: Namespace, typed_in: Path) -> int:
    """Does the job in as many processes as the command asks for. Returns the exit status."""
    if "processes" in options:
        with chdir(typed_in):
            relaunch(options.arguments, processes_to_launch(options.processes, job.config.device))
    if Path.cwd() != typed_in:
        logger.info("The run's relative paths start from %s.", Path.cwd())
    stdout: Any = ForgivingStream(sys.stdout)  # result.json has all that is printed here
    with redirect_stdout(stdout):
        if options.dry_run:
            forecast = run_job(job, running.dry_run)
            if forecast and launched_rank() == 0:
                print(forecast, flush=True)
        else:
            model = run_job(job, running.train).model
            if model and launched_rank() == 0:
                shown = model if Path.cwd() == typed_in else model.absolute()
                print(f"Model: {shown}", flush=True)
                return _status_of(read_result(model.parent))
    return 0


def _status_of(result: dict[str, Any]) -> int:
    """The exit status of a finished run, which is 1 if its scores leave out some of its validation data."""
    incomplete = incomplete_scores(result)
    for scores in incomplete:
        logger.warning("%s: %s", scores["set"], incompleteness(scores))
    return int(bool(incomplete))


def run_job(
    job: Job, work: Callable[[Job, running.Caller], T], note_mistake: Callable[[UserError], None] = lambda error: None
) -> T:
    """Does a job as the process's only work. `note_mistake` is told of a user's mistake before the process ends."""
    if wants_cpu(job.config):
        if job.config.is_sharding:
            return_freed_memory()
        else:
            keep_freed_memory()
    several = launched_processes() > 1
    try:
        with ExitStack() as stack:
            signals = _Signals(stack)
            result = work(job, running.Caller(signals.forward, lambda _: os._exit(1), signals.interrupt))
    except Signalled as interrupt:
        logger.info("Stopped by %s during the start, with nothing to save.", interrupt)
        _leave(interrupt.status)
    except PeerFailed as error:
        logger.error("Stopping after a failure. %s", error)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            time.sleep(2)  # that launcher takes the first rank to end for the cause
        _leave(1)
    except UserError as error:
        note_mistake(error)
        if not several:
            raise
        logger.error("%s", error)
        get_error_handler().record_exception(error)  # the launcher prints it as the root cause
        _leave(2)
    except Exception as error:
        logger.exception("Training failed.")
        if several:
            get_error_handler().record_exception(error)
        _leave(1)
    close_process_group()
    return result


class _Signals:
    """Turns the first signal into an interrupt during the start, and into a request to stop after it.

    A launcher passes on a signal that its group has got already, so all later ones are ignored.
    """

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.stop: StopRequest | None = None
        self.caught: list[signal.Signals] = []

    def interrupt(self) -> None:
        self.caught = self.stack.enter_context(catching(heeded_signals(), self._note, ignore_afterwards=True))

    def forward(self, stop: StopRequest) -> None:
        self.stop = stop
        stop.request_when("a closed pipe", a_reader_has_gone)
        if self.caught:  # a library has swallowed the interrupt
            stop.request(self.caught[0].name)

    def _note(self, number: signal.Signals) -> None:
        if self.stop:
            self.stop.request(number.name)
        elif len(self.caught) == 1:
            raise Signalled(number)


def _leave(status: int) -> NoReturn:
    """Ends the process at once, since a normal exit could wait for ever on a process group that has lost a rank."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)
