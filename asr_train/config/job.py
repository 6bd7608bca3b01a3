"""From a command to the config of its run: the arguments, a config file, and the run's own stored settings."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from asr_train.checkpoint import layout
from asr_train.config import inheritance
from asr_train.config.checks import checked_config, refuse_settings_without_effect
from asr_train.config.compose import Composed, is_shipped, key_of
from asr_train.config.model_choice import compose_with_model, require_files_for_the_family
from asr_train.config.override_quoting import require_text_as_written
from asr_train.config.schema import RunConfig, run_config
from asr_train.config.settings import (
    OF_ONE_COMMAND,
    OF_THE_MACHINE,
    OF_THE_UPDATES,
    Settings,
    as_seen_from_here,
    as_settings,
    is_under,
    nested,
)
from asr_train.config.stored import Branch, CommandRecord, latest_config, read_config, read_record, stored_record
from asr_train.core.errors import UserError
from asr_train.core.schema import build, field_defaults
from asr_train.models.config import ModelConfig
from asr_train.models.families import config_class_of
from asr_train.models.store.metadata import METADATA
from asr_train.storage.run_files import CONFIG, FINAL, has_begun, saved_steps
from asr_train.storage.writing import resolved

LIMITS = ("train.max_steps", "train.max_epoch")
# A new run replaces their `auto` with a value, which it then keeps.
_CHOSEN_ONCE = (
    "optim.lr",
    "train.default_epochs",
    "model.lora.rank",
    "objective.anchor_weight",
    "checkpoint.start_share",
)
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
    changed: list[str] = field(default_factory=list)  # the keys whose values are not the stored ones
    rehearses: str | None = None  # in a dry run, whose output_dir is a scratch folder: the real one

    def with_chosen_values(self, config: RunConfig) -> "Job":
        """The job with the config in which a run has replaced some `auto`s."""
        before = as_settings(asdict(self.config))
        chosen = [key for key, value in as_settings(asdict(config)).items() if value != before[key]]
        return replace(self, config=config, record=replace(self.record, chosen=chosen or self.record.chosen))

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Job":
        return Job(
            run_config(values["config"]), build(CommandRecord, values["record"]), values["kept"], values["changed"]
        )


def training_job(command: Command) -> Job:
    """The job of `train`. If output_dir has checkpoints, that run gives the settings that the command does not."""
    composed = compose_with_model(command.overrides, command.config_dir, command.from_config, command.trust_code)
    own_keys = _set_by_the_user(composed)
    if command.from_config:
        composed = _over_file(composed, Path(command.from_config), command.trust_code)
    run = Path(str(composed.values.get("output_dir")))
    composed, branch = _going_back_only_once(composed, run)
    source = _named_checkpoints_config(composed) or _own_config(composed, run)
    if source:
        return _over_run(composed, source, command, branch)
    require_files_for_the_family(composed)
    config = checked_config(nested(composed.values), command.config_dir)
    refuse_settings_without_effect(config, own_keys)
    return Job(config, CommandRecord(str(Path.cwd()), composed.bundles, base=composed.base.name))


def _set_by_the_user(composed: Composed) -> set[str]:
    """The keys that the arguments or the user's own files set."""
    keys = set(composed.named)
    for bundle, values in composed.bundles.items():
        if not is_shipped(bundle):
            keys |= values.keys() - composed.base.keys
    return keys


def _own_config(composed: Composed, run: Path) -> Path | None:
    """The stored config of the run in output_dir, if the command resumes that."""
    has_result = saved_steps(run) or ((run / FINAL).exists() and has_begun(run))
    if has_result and composed.values.get("resume") == "auto":
        return latest_config(run)
    return None


def working_directory_of(run: Path) -> Path:
    """Where the run's relative paths start from, and where `resuming_job` must be called and run."""
    return Path(read_record(_config_of(run)).working_directory or Path.cwd())


def resuming_job(run: Path, command: Command, typed_in: Path) -> Job:
    """The job of `resume`. `run` and the paths in the command are relative to the directory `typed_in`."""
    composed = compose_with_model(command.overrides, command.config_dir, None, command.trust_code)
    if "output_dir" in composed.typed:
        raise UserError("`resume` goes on in the run's own folder. For another, use `train` with resume=CHECKPOINT.")
    # The folder is named from its project if it can be, so that the project can still be moved.
    folder = Path(os.path.normpath(typed_in / run))
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    values = as_seen_from_here(composed.values, typed_in) | {"output_dir": str(folder)}
    composed = composed._replace(values=values, named=composed.named | {"output_dir"})
    composed, branch = _going_back_only_once(composed, folder)
    return _over_run(composed, _named_checkpoints_config(composed) or _config_of(folder), command, branch)


def _going_back_only_once(composed: Composed, run: Path) -> tuple[Composed, Branch | None]:
    """`resume=PATH` goes back to PATH once. The same command then goes on from where that has led."""
    resume = str(composed.values.get("resume"))
    if resume in ("auto", "never"):
        return composed, None
    named = inheritance.named_settings(composed)
    settings = {key: value for key, value in named.items() if not is_under(key, OF_THE_MACHINE)}
    branch = Branch(os.path.relpath(resolved(Path(resume)), resolved(run)), settings)
    if not saved_steps(run):
        return composed, branch
    before = stored_record(run).branch
    if before and before.checkpoint == branch.checkpoint and _is_same_or_longer(settings, before.settings):
        return composed._replace(values=composed.values | {"resume": "auto"}), branch
    return composed, branch


def _is_same_or_longer(now: Settings, before: Settings) -> bool:
    def is_raised(key: str) -> bool:
        return key in LIMITS and type(now.get(key)) is type(before.get(key)) is int and now[key] > before[key]

    return all(now.get(key) == before.get(key) or is_raised(key) for key in now.keys() | before.keys())


def _named_checkpoints_config(composed: Composed) -> Path | None:
    resume = str(composed.values.get("resume"))
    config = Path(resume, CONFIG)
    if resume not in ("auto", "never") and config.is_file():
        return config
    return None


def _config_of(run: Path) -> Path:
    if (run / layout.META).exists():
        raise UserError(f"{run} is a checkpoint. Name its run folder, and add resume={run} to go back to it.")
    if (run / METADATA).exists():
        raise UserError(f"{run} is a model folder. Name its run folder, or start a new run with init_from.path={run}.")
    config = latest_config(run)
    if config is None:
        if run.is_dir():
            raise UserError(f"{run} has no config.yaml, so its training never began. Name the output_dir of a run.")
        raise UserError(f"{run} is not a folder. Name the output_dir of a run.")
    return config


def _over_file(composed: Composed, path: Path, trust_code: bool) -> Composed:
    """The command with the settings of a config file, which from then on count as named by it."""
    record = read_record(path)
    origin = Path(record.working_directory or ".")
    named = inheritance.named_settings(composed)
    dropped = {*OF_ONE_COMMAND, *composed.typed & {"model", *_WHOLE_GROUPS}}
    stored = as_seen_from_here(as_settings(read_config(path)), origin)
    if "model" in composed.typed:
        dropped.add("decoding.method")  # it names the heads of the file's model
        if composed.values.get("model.family") != stored.get("model.family"):
            dropped.update(_CHOSEN_ONCE)  # one family's rate may destroy another's weights
    kept = inheritance.inherited(stored, named, dropped)
    if any(is_under(key, ["data.train", "data.valid", "data.valid_share", "model", "init_from"]) for key in named):
        kept |= {key: "auto" for key in record.chosen if key in kept}  # they were chosen for other data or weights
    _require_trust(kept, composed, path, trust_code)
    require_text_as_written(path, str(kept.get("model.family", ModelConfig.family)), is_whole_config=True)
    if "output_dir" in named and "model.family" in kept:  # a new run must find the pretrained weights itself
        source_keys = config_class_of(str(kept["model.family"])).source_keys
        kept = as_seen_from_here(kept, origin, [f"model.{key}" for key in source_keys])
    return composed._replace(values=inheritance.merged(composed.values, kept, named), named={*kept, *named})


def _over_run(composed: Composed, source: Path, command: Command, branch: Branch | None) -> Job:
    record = read_record(source)
    stored = as_seen_from_here(as_settings(read_config(source)), Path(record.working_directory or "."))
    if not stored.keys() & {"output_dir", "data.train"}:
        raise UserError(f"{source} is not the config of a run of ours. Choose another output_dir.")
    named = _without_settled_autos(inheritance.named_settings(composed, record), composed, stored, record)
    dropped = {"output_dir", *OF_ONE_COMMAND, *composed.typed & _WHOLE_GROUPS}
    has_finished = Path(str(composed.values["output_dir"]), FINAL).exists()
    if has_finished and any(named.get(key) and not stored.get(key) for key in LIMITS):
        dropped.update(LIMITS)  # the limit that it has reached would leave the new kind of limit without effect
    if _names_a_new_model(composed, record):
        # `model=NAME` describes a whole model, so what no file or argument sets has its default.
        dropped.update(key for key in stored if is_under(key, ["model"]) and key not in composed.values)
    kept = inheritance.inherited(stored, named, dropped)
    _require_trust(kept, composed, source, command.trust_code)
    config = checked_config(nested(inheritance.merged(composed.values, kept, named)), command.config_dir)
    without_the_run = _section_defaults(config) | composed.values
    settings = as_settings(asdict(config))
    differing = {key: value for key, value in settings.items() if value != without_the_run.get(key)}
    changed = [key for key, value in stored.items() if settings.get(key) != value]
    if not branch and not any(is_under(key, OF_THE_UPDATES) for key in changed):
        branch = record.branch  # the run is still what that command has made of it
    unnamed = {bundle: values for bundle, values in record.bundles.items() if key_of(bundle) not in composed.typed}
    base = composed.base.name if "exp" in composed.typed else record.base
    chosen = [key for key in record.chosen if key not in changed]
    record = CommandRecord(str(Path.cwd()), unnamed | composed.bundles, branch, base, chosen)
    return Job(config, record, differing, changed)


def _without_settled_autos(named: Settings, composed: Composed, stored: Settings, record: CommandRecord) -> Settings:
    """On a resume, `auto` stands for what the run chose at its start. It cannot choose later."""
    autos = {key for key in _CHOSEN_ONCE if named.get(key) == "auto"}
    in_place_of_the_users = (autos & composed.typed) - set(record.chosen)
    for key in sorted(in_place_of_the_users):
        if stored.get(key, "auto") != "auto" and key != "checkpoint.start_share":  # that is chosen at the end
            raise UserError(
                f"This run was given {key}={stored[key]}, and only a new run can choose a value for `auto`. "
                f"Give a number, leave {key} out, or choose another output_dir."
            )
    settled = autos - in_place_of_the_users
    return {key: value for key, value in named.items() if key not in settled}


def _names_a_new_model(composed: Composed, record: CommandRecord) -> bool:
    """Whether the command has a `model=NAME` that the run is known not to have used."""
    if record.base is None:  # the record does not tell what the run began with
        return False
    return any(key_of(bundle) == "model" for bundle in composed.bundles.keys() - record.bundles.keys())


def _require_trust(kept: Settings, composed: Composed, source: Path, trust_code: bool) -> None:
    """Refuses stored settings that would run code. What the command would have set anyway needs no permission."""
    if trust_code:
        return
    only_stored = {key: value for key, value in kept.items() if value != composed.values.get(key)}
    inheritance.require_trust(only_stored, source)


def _section_defaults(config: RunConfig) -> Settings:
    sections = {"model": config.model, "objective": config.objective}
    return as_settings({name: field_defaults(section) for name, section in sections.items()})
