"""Trains from Python: in the caller's process, or in processes of its own. A signal first lets the run save."""

import codecs
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from asr_train.api.options import Data, PathLike, optional_path
from asr_train.api.results import TrainingResult
from asr_train.api.tables import is_table, path_of, paths_of
from asr_train.config.checks import check_run
from asr_train.config.compose import as_overrides
from asr_train.config.job import Command, Job, resuming_job, training_job, working_directory_of
from asr_train.core.errors import UserError
from asr_train.core.logs import logging_to_screen
from asr_train.core.signals import STOP_SIGNALS, catching, stop_without_the_launcher
from asr_train.core.terminal import RELAYED_TO_SCREEN, shows_progress
from asr_train.data.loading.workers import MOST_PROCESSES
from asr_train.engine.launch import launched_processes, processes_to_launch
from asr_train.run import train as running
from asr_train.run.dry_run import Forecast
from asr_train.run.launcher import run_processes
from asr_train.training.stopping import StopRequest

_WORKER = "asr_train.cli.job_worker"

T = TypeVar("T")
Work = Callable[[Job, running.Caller], T]  # a function of `running`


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
    sets = {"data.train": data, "data.valid": valid, "data.keep": keep}
    job = training_job(_command(settings, sets, config_dir, from_config, trust_code))
    return TrainingResult(*_run(job, running.train, processes))


def dry_run(
    *settings: str | Mapping[str, Any],
    data: Data = None,
    valid: Data = None,
    keep: Data = None,
    processes: int | None = None,
    config_dir: PathLike | None = None,
    from_config: PathLike | None = None,
    trust_code: bool = False,
) -> Forecast | None:
    """Measures the steps, time, memory and disk that the same call of `train` would take. None if it has finished."""
    sets = {"data.train": data, "data.valid": valid, "data.keep": keep}
    job = training_job(_command(settings, sets, config_dir, from_config, trust_code))
    return _run(job, running.dry_run, processes)


def resume(
    run: PathLike,
    *settings: str | Mapping[str, Any],
    processes: int | None = None,
    config_dir: PathLike | None = None,
    trust_code: bool = False,
) -> TrainingResult:
    """Goes on with a run from its folder alone. Meanwhile, the working directory is the one in which it began."""
    called_in = Path.cwd()
    command = _command(settings, {}, config_dir and Path(config_dir).absolute(), None, trust_code)
    with chdir(working_directory_of(Path(run))):
        result = TrainingResult(*_run(resuming_job(Path(run), command, called_in), running.train, processes))
        return result._replace(model=result.model and result.model.absolute())


def _command(
    settings: tuple[Any, ...],
    sets: Mapping[str, Data],
    config_dir: PathLike | None,
    from_config: PathLike | None,
    trust_code: bool,
) -> Command:
    if _is_rank():
        stop_without_the_launcher()
    folder = optional_path(config_dir)
    with logging_to_screen():
        overrides = _overrides(settings, folder)
        overrides += _data_overrides(sets, overrides)
    return Command(overrides, folder, optional_path(from_config), trust_code)


def _is_rank() -> bool:
    return "LOCAL_RANK" in os.environ


def _run(job: Job, work: Work[T], processes: int | None) -> T:
    check_run(job.config)
    count = _process_count(processes, job.config.device)
    # DeepSpeed and FSDP change their process for good, so they get one of their own.
    if count > 1 or (job.config.is_sharding and not _is_rank()):
        return _run_in_processes(job, work, count)
    return _run_here(job, work)


def _data_overrides(sets: Mapping[str, Data], others: list[str]) -> list[str]:
    values: dict[str, Any] = {}
    for key, data in sets.items():
        if data is None:
            continue
        if any(other.lstrip("+").startswith(f"{key}=") for other in others):
            raise UserError(f"{key} is given as a setting and as a keyword. Leave out one of them.")
        paths = paths_of(data, key.rpartition(".")[2])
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
            written[key] = path_of(value, key.rpartition(".")[2])
    return written


def _process_count(asked: int | None, device: str) -> int:
    if asked is not None and not (isinstance(asked, int) and 0 < asked <= MOST_PROCESSES):
        raise UserError(f"processes is {asked!r}, but must be a whole number, 1 or more and at most {MOST_PROCESSES}.")
    if _is_rank() and asked not in (None, launched_processes()):
        raise UserError(f"processes={asked}, but a launcher has started {launched_processes()} already. Leave it out.")
    return processes_to_launch(asked, device)


def _run_here(job: Job, work: Work[T]) -> T:
    with ExitStack() as until_closed:

        def forward_signals(stop: StopRequest) -> None:
            # The signal acts only after the run has closed its files and has put the process's settings back.
            until_closed.enter_context(_deferring_signals(lambda caught: stop.request(caught.name)))

        with logging_to_screen():
            return work(job, running.Caller(forward_signals, _abort))


def _abort(stop: StopRequest) -> None:
    """Ends a run that hangs. One of several ranks must exit, or all would wait. A lone process never does."""
    if launched_processes() > 1:
        os._exit(1)
    stop.request("the watchdog")


def _run_in_processes(job: Job, work: Work[T], processes: int) -> T:
    for name in (job.config.model.family, getattr(job.config.objective, "reward", "")):
        if name.startswith("__main__:"):
            raise UserError(f"Other processes cannot import {name} from a script or notebook. Move it into a module.")
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job.as_json()))
        status = _run_and_relay([_WORKER, work.__name__, str(job_file), scratch], processes, Path(scratch, "output"))
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(scratch).glob("rank-*"))]
    mistakes = [outcome["mistake"] for outcome in outcomes if "mistake" in outcome]
    if mistakes:
        raise UserError(mistakes[0])
    if status or not outcomes:
        raise RuntimeError(
            f"Training failed with status {status}. The cause is above, and in {job.config.output_dir}/train.log."
        )
    return cast(T, outcomes[0]["result"])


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
