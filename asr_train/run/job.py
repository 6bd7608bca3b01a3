"""From a command to the config of its run: the arguments, a config file, and the run's own stored settings."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asr_train.checkpoint import layout
from asr_train.core.errors import UserError
from asr_train.core.schema import build, field_defaults
from asr_train.run import inheritance
from asr_train.run.compose import Composed, checked_config, compose_command
from asr_train.run.config import RunConfig, run_config
from asr_train.run.settings import Settings, as_seen_from_here, as_settings, nested
from asr_train.run.stored import CommandRecord, latest_config, read_config, read_record

_OF_ONE_COMMAND = ("resume", "output_dir", "data.reindex", "train.max_minutes")  # a resume never takes these over
_WHOLE_GROUPS = {"deepspeed", "fsdp"}  # choosing one of their files replaces the whole stored section


@dataclass(frozen=True)
class Command:
    overrides: Sequence[str] = ()
    config_dir: str | None = None
    from_config: str | None = None
    trust_code: bool = False


@dataclass(frozen=True)
class Job:
    config: RunConfig
    record: CommandRecord
    kept: dict[str, Any] = field(default_factory=dict)  # stored settings that the command alone would not have given

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Job":
        return Job(run_config(values["config"]), build(CommandRecord, values["record"]), values["kept"])


def training_job(command: Command) -> Job:
    """If the config names a run that has checkpoints, that run's settings stand for all that the command leaves out."""
    composed = compose_command(command.overrides, command.config_dir)
    if command.from_config:
        composed = _over_file(composed, Path(command.from_config), command.trust_code)
    run, resume = Path(str(composed.values.get("output_dir"))), str(composed.values.get("resume"))
    if resume == "auto":
        source = latest_config(run) if layout.saved_steps(run) else None
    else:
        source = Path(resume, layout.CONFIG) if resume != "never" and Path(resume, layout.CONFIG).is_file() else None
    if source is None:
        return Job(
            checked_config(composed.values, command.config_dir), CommandRecord(str(Path.cwd()), composed.options)
        )
    return _over_run(composed, source, command)


def working_directory_of(run: Path) -> Path:
    """Where the run's relative paths start from, and where `resuming_job` must be called and run."""
    return Path(read_record(_config_of(run)).working_directory or Path.cwd())


def resuming_job(run: Path, command: Command, typed_in: Path) -> Job:
    """`run` and the paths in the command are relative to the directory `typed_in`."""
    composed = compose_command(command.overrides, command.config_dir)
    if "output_dir" in composed.typed:
        raise UserError(
            "`resume` goes on in the run's own folder. For another, use `train --from-config` with resume=PATH."
        )
    folder = run if typed_in.resolve() == Path.cwd().resolve() else typed_in / run
    named = as_seen_from_here(composed.named, typed_in) | {"output_dir": str(folder)}
    return _over_run(composed._replace(named=named), _config_of(folder), command)


def _config_of(run: Path) -> Path:
    if (run / layout.META).exists():
        raise UserError(f"{run} is a checkpoint. Name its run folder, and add resume={run} to go back to it.")
    if (config := latest_config(run)) is None:
        problem = "has no config.yaml, so its training never began" if run.is_dir() else "is not a folder"
        raise UserError(f"{run} {problem}. Name the output_dir of a run.")
    return config


def _over_file(composed: Composed, path: Path, trust_code: bool) -> Composed:
    """Everything in the file counts as named by the command."""
    dropped = {"resume", *composed.typed & {"model", *_WHOLE_GROUPS}}
    kept = _stored(path, read_record(path), composed.named, dropped, trust_code)
    values = inheritance.merged(as_settings(composed.values), kept, composed.named)
    return composed._replace(
        values=nested(values), named={key: values[key] for key in kept | composed.named if key in values}
    )


def _over_run(composed: Composed, source: Path, command: Command) -> Job:
    record, alone = read_record(source), as_settings(composed.values)
    named = inheritance.with_options_as_first_used(composed, record.options)
    kept = _stored(source, record, named, {*_OF_ONE_COMMAND, *composed.typed & _WHOLE_GROUPS}, command.trust_code)
    config = checked_config(nested(inheritance.merged(alone, kept, named)), command.config_dir)
    # What the command would have given without a run, with the defaults of this model and objective.
    alone = _section_defaults(config) | alone | composed.named
    differing = {key: value for key, value in as_settings(asdict(config)).items() if value != alone.get(key)}
    return Job(config, CommandRecord(str(Path.cwd()), composed.options | record.options), differing)


def _stored(path: Path, record: CommandRecord, named: Settings, dropped: set[str], trust_code: bool) -> Settings:
    stored = as_seen_from_here(as_settings(read_config(path)), Path(record.working_directory or "."))
    kept = inheritance.inherited(stored, named, dropped)
    if not trust_code:
        inheritance.require_trust(kept, path)
    return kept


def _section_defaults(config: RunConfig) -> Settings:
    sections = {"model": config.model, "objective": config.objective}
    return as_settings({name: field_defaults(section) for name, section in sections.items()})
