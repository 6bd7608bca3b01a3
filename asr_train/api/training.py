"""Trains from Python: in the caller's process, or in processes of its own. A signal first lets the run save."""

import codecs
import json
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from asr_train.api.options import Data, PathLike, optional_path
from asr_train.api.results import TrainingResult
from asr_train.api.tables import is_table, path_of, paths_of
from asr_train.config.checks import check_run
from asr_train.config.compose import as_overrides
from asr_train.config.job import Command, Job, training_job
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.core.signals import STOP_SIGNALS, catching, stop_without_the_launcher
from asr_train.core.terminal import RELAYED_TO_SCREEN, shows_progress
from asr_train.data.loading.workers import MOST_PROCESSES
from asr_train.engine.launch import launched_processes, processes_to_launch
from asr_train.run import train as running
from asr_train.run.launcher import run_processes
from asr_train.storage.files import read_json
from asr_train.training.stopping import StopRequest

_WORKER = "asr_train.cli.job_worker"


def train(
    *settings: str | Mapping[str, Any],
    data: Data = None,
    valid: Data = None,
    keep: Data = None,
    processes: int | None = None,
    config_dir: PathLike | None = None,
    from_config: PathLike | None = None,
    trust_code: bool = False,
) -> TrainingResult:
    """Does what `asr-train train` does. Each of `settings` is an argument such as "optim.lr=1e-3", or a mapping.

    `data`, `valid` and `keep` set data.train, data.valid and data.keep, and may be in memory.
    The same call resumes. KeyboardInterrupt is raised only after the run has been saved.
    """
    is_rank = "LOCAL_RANK" in os.environ
    if is_rank:
        stop_without_the_launcher()
    folder = optional_path(config_dir)
    with logging_to_screen():
        overrides = _overrides(settings, folder)
        overrides += _data_overrides({"data.train": data, "data.valid": valid, "data.keep": keep}, overrides)
    job = training_job(Command(overrides, folder, optional_path(from_config), trust_code))
    check_run(job.config)
    count = _process_count(processes, job.config.device)
    # DeepSpeed and FSDP change their process for good, so they get one of their own.
    if count > 1 or (job.config.is_sharding and not is_rank):
        return _train_in_processes(job, count)
    return TrainingResult(*_train_here(job))


def _data_overrides(sets: Mapping[str, Data], others: list[str]) -> list[str]:
    values: dict[str, Any] = {}
    for key, data in sets.items():
        if data is None:
            continue
        if any(other.lstrip("+").startswith(f"{key}=") for other in others):
            raise UserError(f"{key} is given as a setting and as a keyword. Leave out one of them.")
        paths = paths_of(data)
        values[key] = paths[0] if len(paths) == 1 else paths
    return as_overrides(values)


def _overrides(settings: tuple[Any, ...], config_dir: str | None) -> list[str]:
    overrides = []
    for setting in settings:
        if isinstance(setting, str):
            overrides.append(setting)
        elif isinstance(setting, Mapping):
            overrides += as_overrides(_with_tables_written(setting), config_dir)
        else:
            raise UserError(f"A setting is text such as 'optim.lr=1e-3', or a mapping, but not {setting!r}.")
    return overrides


def _with_tables_written(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with a path for each table. A list of dicts is none here, since it describes corpora."""
    written = dict(values)
    for key, value in values.items():
        if isinstance(value, Mapping):
            written[key] = _with_tables_written(value)
        elif is_table(value) and not isinstance(value, list | tuple):
            written[key] = path_of(value)
    return written


def _process_count(asked: int | None, device: str) -> int:
    if asked is not None and not (isinstance(asked, int) and 0 < asked <= MOST_PROCESSES):
        raise UserError(f"processes is {asked!r}, but must be a whole number, 1 or more and at most {MOST_PROCESSES}.")
    if "LOCAL_RANK" in os.environ and asked not in (None, launched_processes()):
        raise UserError(f"processes={asked}, but a launcher has started {launched_processes()} already. Leave it out.")
    return processes_to_launch(asked, device)


def _train_here(job: Job) -> running.TrainingResult:
    with ExitStack() as until_closed:

        def forward_signals(stop: StopRequest) -> None:
            # The signal acts only after the run has closed its files and has put the process's settings back.
            until_closed.enter_context(_deferring_signals(lambda caught: stop.request(caught.name)))

        with logging_to_screen():
            return running.train(job, running.Caller(forward_signals, _abort))


def _abort(stop: StopRequest) -> None:
    """Ends a run that hangs. One of several ranks must exit, or all would wait. A lone process never does."""
    if launched_processes() > 1:
        os._exit(1)
    stop.request("the watchdog")


def _train_in_processes(job: Job, processes: int) -> TrainingResult:
    for name in (job.config.model.family, getattr(job.config.objective, "reward", "")):
        if name.startswith("__main__:"):
            raise UserError(f"Other processes cannot import {name} from a script or notebook. Move it into a module.")
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job.as_json()))
        status = _run_and_relay([_WORKER, str(job_file), scratch], processes, Path(scratch, "output"))
        outcomes = [read_json(path) for path in sorted(Path(scratch).glob("rank-*.json"))]
    mistakes = [outcome["mistake"] for outcome in outcomes if "mistake" in outcome]
    if mistakes:
        raise UserError(mistakes[0])
    if status or not outcomes:
        raise RuntimeError(
            f"Training failed with status {status}. The cause is above, and in {job.config.output_dir}/train.log."
        )
    outcome = outcomes[0]
    model = Path(outcome["model"]) if outcome["model"] else None
    return TrainingResult(outcome["finished"], outcome["step"], model)


def _run_and_relay(arguments: list[str], processes: int, output: Path) -> int:
    """Runs the ranks, and passes their output on to `sys.stderr`, which is where a notebook looks.

    It comes through a file, so that the ranks can still write, and save, if this process is killed.
    """
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if shows_progress():
        environment[RELAYED_TO_SCREEN] = "1"
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    caught: list[signal.Signals] = []
    with output.open("wb") as file, output.open("rb") as written, _deferring_signals(caught.append):

        def relay() -> None:
            text = decoder.decode(written.read())
            if text:
                print(text, end="", file=sys.stderr, flush=True)

        # In sessions of their own, they get a notebook's interrupt only from us.
        status = run_processes(
            arguments, processes, caught, environment, relay, stdout=file, stderr=file, start_new_session=True
        )
        relay()
        return status


@contextmanager
def _deferring_signals(note: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Calls `note` for the first signal, and raises that signal again at the end. A second Ctrl-C acts at once."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return

    def on_signal(number: signal.Signals) -> None:
        if caught.count(signal.SIGINT) > 1 and launched_processes() == 1:  # a launcher repeats its group's signals
            raise KeyboardInterrupt
        note(number)

    wanted = [number for number in STOP_SIGNALS if _would_stop_us(number)]
    with catching(wanted, on_signal) as caught:
        yield
    if caught:
        signal.raise_signal(caught[0])


def _would_stop_us(number: signal.Signals) -> bool:
    """Whether this signal asks the process to stop. A program may well use the rarer ones for something else."""
    handler = signal.getsignal(number)
    if handler == signal.SIG_DFL:
        return True
    return number in (signal.SIGINT, signal.SIGTERM) and handler not in (None, signal.SIG_IGN)
