"""Turns arguments in Hydra's sweep syntax into runs, each with a folder that its values name."""

import math
import os
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from asr_train.config.checks import check_run
from asr_train.config.compose import MOST_CHOICES, compose_command, hydras_choices, key_of
from asr_train.config.job import Command, training_job
from asr_train.config.override_quoting import quoted
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.run.folder import require_unused_names
from asr_train.storage.run_files import has_begun

_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
_TOKEN = re.compile(r"""\\.|(?<![^\s,:\[{])(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)
_LONGEST_NAME = 120


class SweptRun(NamedTuple):
    values: dict[str, str]  # of the keys that vary, as they were typed
    command: Command
    config: RunConfig

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir)


def swept_runs(command: Command) -> list[SweptRun]:
    """The runs of a sweep, all of which are checked before the first one starts."""
    choices = [_choices(argument, command.config_dir) for argument in command.overrides]
    if math.prod(map(len, choices)) > MOST_CHOICES:
        raise UserError(f"This sweep has more than {MOST_CHOICES:,} runs. Divide it.")
    keys = [key_of(each[0]) for each in choices]
    varying = [place for place, each in enumerate(choices) if len(each) > 1]
    if not varying:
        raise UserError("--multirun needs a setting with several values, such as optim.lr=1e-3,3e-3.")
    for place in varying:
        if keys[place] == "output_dir":
            raise _cannot_sweep("output_dir", "it holds the runs' folders")
        if keys.count(keys[place]) > 1:
            raise _cannot_sweep(keys[place], "it is set twice")
    runs = []
    for arguments in product(*choices):
        values = {keys[place]: arguments[place].partition("=")[2] for place in varying}
        folder = _root(replace(command, overrides=arguments)) / _name(values)
        own = replace(command, overrides=[*arguments, f"output_dir={_as_text(folder)}"])
        config = training_job(own).config
        check_run(config)
        require_unused_names(folder)
        runs.append(SweptRun(values, own, config))
    return runs


def common_folder(runs: list[SweptRun]) -> Path:
    parents = [run.folder.parent for run in runs]
    if len(set(parents)) == 1:
        return parents[0]
    return Path(os.path.commonpath([each.absolute() for each in parents]))


def _cannot_sweep(key: str, reason: str) -> UserError:
    return UserError(f"Cannot sweep over {key}, since {reason}. Give it one value or one list of values.")


def _choices(argument: str, config_dir: str | None) -> list[str]:
    """One argument for each value. A plain list is split here, since Hydra would take 2027_01_15 for a number."""
    key, equals, value = argument.partition("=")
    if not equals or key.startswith("~"):
        return [argument]
    values = _split_at_commas(value)
    if _FUNCTION.fullmatch(value):
        values = hydras_choices(argument, config_dir)
    if not values or (len(values) > 1 and "" in values):
        raise UserError(f"{argument} leaves a choice empty. Write the values with commas between them, and no spaces.")
    return [f"{key}={each}" for each in dict.fromkeys(values)]


def _split_at_commas(text: str) -> list[str]:
    """Splits at the commas that are not within brackets or quotes, or after a backslash."""
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _root(command: Command) -> Path:
    composed = compose_command(command.overrides, command.config_dir)
    name = str(composed.values["output_dir"])
    if not name.strip():
        raise UserError("output_dir is empty. Is a shell variable not set? Name the sweep's folder.")
    if "output_dir" not in composed.typed:
        name += "-sweep"
    root = Path(name)
    if has_begun(root):
        raise UserError(f"output_dir={root} holds a run, so it cannot hold a sweep's runs. Choose another.")
    return root


def _name(values: dict[str, str]) -> str:
    """A run's folder name. It has only the values, so a longer or reordered sweep finds its earlier runs."""
    whole = ",".join(f"{key}={value}" for key, value in sorted(values.items()))
    safe = re.sub(r"[^\w.=,+-]+", "_", whole).encode()[:_LONGEST_NAME].decode(errors="ignore")
    if safe == whole:
        return safe
    return f"{safe}-{derive_seed(whole) % 16**8:08x}"


def _as_text(folder: Path) -> str:
    return quoted(str(folder).replace("${", "\\${"))
