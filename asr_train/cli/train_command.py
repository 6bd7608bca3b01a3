"""The commands `train` and `resume`: from their arguments to a checked job, without waiting for torch."""

from argparse import Namespace
from contextlib import chdir
from pathlib import Path

from asr_train.cli.main import import_quickly
from asr_train.config.checks import check_run
from asr_train.config.job import Command, Job, resuming_job, training_job, working_directory_of
from asr_train.config.stored import as_yaml


def train(options: Namespace) -> int:
    command = Command(options.overrides, options.config_dir, options.from_config, options.trust_code)
    if options.multirun:
        return int(import_quickly("sweep_command").sweep(command, options))
    return _start(training_job(command), options, Path.cwd())


def resume(options: Namespace) -> int:
    typed_in = Path.cwd()
    run = Path(options.run_folder)
    config_dir = None
    if options.config_dir:
        config_dir = str(typed_in / options.config_dir)
    command = Command(options.overrides, config_dir, None, options.trust_code)
    with chdir(working_directory_of(run)):
        return _start(resuming_job(run, command, typed_in), options, typed_in)


def _start(job: Job, options: Namespace, typed_in: Path) -> int:
    if options.cfg:
        print(as_yaml(job.config), end="")
        return 0
    if "processes" in options:
        check_run(job.config)  # once, and not in each rank
    return int(import_quickly("training").start(job, options, typed_in))
