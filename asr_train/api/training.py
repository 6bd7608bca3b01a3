"""Training from Python."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from asr_train.api.interrupts import deferring_signals
from asr_train.api.launched import train_in_processes
from asr_train.config.compose import as_overrides
from asr_train.config.job import Command, training_job
from asr_train.config.schema import check_run
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.core.orphans import stop_without_the_launcher
from asr_train.data.loading.parallel import MOST_PROCESSES
from asr_train.engine.launch import launched_processes, processes_to_launch
from asr_train.run import train as running
from asr_train.training.stopping import StopRequest


def train(
    *settings: str | Mapping[str, Any],
    processes: int | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    from_config: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> running.TrainingResult:
    """Does what `asr-train train` does. Each of `settings` is an argument such as "optim.lr=1e-3", or a mapping.

    The same call resumes. KeyboardInterrupt is raised only after the run has been saved.
    """
    folder, file = (None if path is None else os.fspath(path) for path in (config_dir, from_config))
    if "LOCAL_RANK" in os.environ:
        stop_without_the_launcher()
    job = training_job(Command(_overrides(settings, folder), folder, file, trust_code))
    check_run(job.config)
    count = _processes(processes, job.config.device)
    is_rank = "LOCAL_RANK" in os.environ
    # DeepSpeed and FSDP change their process for good, so they get one of their own.
    if count > 1 or (job.config.is_sharding and not is_rank):
        return train_in_processes(job, count)
    with ExitStack() as until_closed:

        def forward_signals(stop: StopRequest) -> None:
            # The signal acts only after the run has closed its files and has put the process's settings back.
            until_closed.enter_context(deferring_signals(lambda caught: stop.request(caught.name)))

        with logging_to_screen():
            return running.train(job, running.Caller(forward_signals, _abort))


def _overrides(settings: tuple[Any, ...], config_dir: str | None) -> list[str]:
    overrides = []
    for each in settings:
        if not isinstance(each, str | Mapping):
            raise UserError(f"A setting is text such as 'optim.lr=1e-3', or a mapping, but not {each!r}.")
        overrides += [each] if isinstance(each, str) else as_overrides(each, config_dir)
    return overrides


def _processes(asked: int | None, device: str) -> int:
    if asked is not None and not (isinstance(asked, int) and 0 < asked <= MOST_PROCESSES):
        raise UserError(f"processes is {asked!r}, but must be a whole number, 1 or more and at most {MOST_PROCESSES}.")
    if "LOCAL_RANK" in os.environ and asked not in (None, launched_processes()):
        raise UserError(f"processes={asked}, but a launcher has started {launched_processes()} already. Leave it out.")
    return processes_to_launch(asked, device)


def _abort(stop: StopRequest) -> None:
    """One of several ranks must leave, or all would wait for ever. A notebook or script is never ended for its user."""
    if launched_processes() > 1:
        os._exit(1)
    stop.request("the watchdog")
