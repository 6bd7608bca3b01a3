"""What a run folder records of how it was started: config.yaml and command.json."""

import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from asr_train import migrations
from asr_train.checkpoint import layout
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.data.config import DataConfig
from asr_train.storage.files import is_blanked, read_json
from asr_train.storage.paths import exists
from asr_train.storage.run_files import CHECKPOINTS, COMMAND, CONFIG, saved_steps
from asr_train.storage.stores import is_url
from asr_train.storage.writing import replace_text, write_json

_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Branch:
    """A command with `resume=PATH`, which has been carried out."""

    checkpoint: str  # as seen from the run folder
    settings: dict[str, Any]  # those that it named, and that decide the result


@dataclass(frozen=True)
class CommandRecord:
    working_directory: str | None = None
    bundles: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each file such as `+exp=an4` has set
    branch: Branch | None = None
    base: str | None = None  # the shipped experiment that its own built on; "" for none, and None if that is not known
    chosen: list[str] = field(default_factory=list)  # the settings whose `auto` the run has replaced with a value


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few of them can stand for billions of values
            raise yaml.YAMLError("it refers to an anchor; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{key.value}' a second time")
            keys.add(key.value)
        return mapping


class _Dumper(yaml.SafeDumper):
    pass


for _kind in (_Loader, _Dumper):  # PyYAML alone takes 1e-3 for text, where Hydra reads a number
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def as_yaml(config: RunConfig) -> str:
    return yaml.dump(asdict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> dict[str, Any]:
    """The values of a config.yaml as they stand: nothing in it is interpolated."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UserError(f"{path} is larger than 1 MB, so it is not a run's config.yaml.")
        values = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a run's config.yaml.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a config: {error}") from error
    if not (isinstance(values, dict) and values):
        raise UserError(f"{path} holds no settings. Name a run's config.yaml; each checkpoint has a copy.")
    return migrations.run_config(values)


def latest_config(run: Path) -> Path | None:
    """The file with the settings that the run had last."""
    copies = (layout.checkpoint_path(run, step) / CONFIG for step in reversed(saved_steps(run)))
    return next((path for path in (run / CONFIG, *copies) if path.is_file() and not is_blanked(path)), None)


def read_record(config: Path) -> CommandRecord:
    """The record of the run that a config.yaml belongs to, even if that has been moved or has no command.json."""
    run = Path(os.path.normpath(config.absolute())).parent
    if (run / layout.META).exists() and run.parent.name == CHECKPOINTS:
        run = run.parents[1]
    stored = read_config(config)
    record = stored_record(run)
    if not (run / COMMAND).exists():
        record = build(CommandRecord, migrations.missing_command_record(stored))
    return replace(record, working_directory=_project_folder(run, stored, record.working_directory))


def _project_folder(run: Path, stored: dict[str, Any], recorded: str | None) -> str | None:
    """The folder that the run's relative paths start from, if that is known."""
    if recorded and not Path(recorded).is_dir():
        recorded = None
    # A relative output_dir tells where the run's project is now, even if it has been moved or copied.
    parts = Path(str(stored.get("output_dir", "/"))).parts
    if 0 < len(parts) < len(run.parts) and run.parts[-len(parts) :] == parts:
        project = run.parents[len(parts) - 1]
        if not recorded or _has_training_data(project, stored):
            return str(project)
    return recorded


def stored_record(run: Path) -> CommandRecord:
    path = run / COMMAND
    if not path.exists() or is_blanked(path):
        return CommandRecord()
    try:
        return build(CommandRecord, migrations.command_record(read_json(path)))
    except UserError as error:
        raise UserError(f"{path} is damaged, and can be removed: {error}") from error


def _has_training_data(project: Path, stored: dict[str, Any]) -> bool:
    """Whether the data are there. They are not if a run folder was copied without its project, as into a backup."""
    try:
        corpora = build(DataConfig, {"train": stored["data"]["train"]}).corpora("train")
    except (UserError, KeyError, TypeError):  # checking the whole config will name the mistake
        return False
    return all(is_url(corpus.path) or exists(project / corpus.path) for corpus in corpora.values())


def write_run_files(run: Path, config: RunConfig, record: CommandRecord) -> None:
    write_json(run / COMMAND, asdict(record))  # first, as it shows that the other files here are a run's
    replace_text(run / CONFIG, as_yaml(config))
