"""From command-line overrides to a checked config, through Hydra."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_train.config.funasr_keys import EQUIVALENTS
from asr_train.config.override_quoting import as_typed, quoted, require_text_as_written
from asr_train.config.schema import RunConfig, run_config
from asr_train.config.settings import DEEP_SUBSAMPLING, Settings, as_settings, nested
from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import flatten

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# The files of these groups bundle many values. Those of the other groups only make a choice, such as optim=muon.
_BUNDLE_GROUPS = ("exp", "model", "tokenizer")
_RETUNED = "_v2"  # ends the name of a model option that has deep subsampling, and is missing from that of its plain one
MOST_CHOICES = 1000  # in a sweep


class Base(NamedTuple):
    """The shipped experiment that a command names, or that the user's own builds on."""

    name: str = ""
    keys: frozenset[str] = frozenset()  # that have their values from it, and from no file of the user's


class Composed(NamedTuple):
    """What a command's arguments say, before anything is taken from a stored run."""

    values: Settings  # with the defaults
    named: set[str]  # the keys that its arguments set, other than through a bundle
    bundles: dict[str, Settings]  # for each argument such as `+exp=an4`, what its file sets
    typed: set[str]  # the keys and groups that stand in the arguments themselves
    base: Base


def compose_command(overrides: Sequence[str], config_dir: str | None, plain: bool = False) -> Composed:
    """With `plain`, or for another family, a model option that the user has not chosen gives way to its plain one."""
    groups = _groups(config_dir)
    arguments = [_for_hydra(override, groups, "conformer") for override in overrides]
    values = as_settings(_compose(arguments, config_dir))
    family = str(values.get("model.family", "conformer"))  # a class of the user's may have more settings that take text
    respelt = [_for_hydra(override, groups, family) for override in overrides]
    if respelt != arguments:
        arguments = respelt
        values = as_settings(_compose(respelt, config_dir))
    for file in sorted(Path(config_dir).glob("*/**/*.yaml")) if config_dir else ():
        require_text_as_written(file, family)
    bundles = [each for each in arguments if each[0] != "~" and key_of(each) in _BUNDLE_GROUPS]
    others = [each for each in arguments if each[0] != "~" and each not in bundles]
    if (plain or family != "conformer") and values.get(DEEP_SUBSAMPLING) is True:
        values = as_settings(_compose([*_plain_option(arguments, config_dir), *arguments], config_dir))
    return Composed(
        values,
        named=set(_set_by(others, config_dir)),
        bundles={each: _set_by([each], config_dir) for each in bundles},
        typed=set(map(key_of, arguments)),
        base=_base_of(bundles, config_dir),
    )


def key_of(argument: str) -> str:
    return argument.lstrip("+~").partition("=")[0]


def hydras_choices(argument: str, config_dir: str | None) -> list[str]:
    """The values of a sweep that is written as one of Hydra's functions, such as `range(3)` or `glob(*)`."""
    key, _, value = argument.lstrip("+").partition("=")
    try:
        override = _parsed(f"{key}={value}")
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            return override.value().filter(sorted(_groups(config_dir).get(key, ())))  # type: ignore[union-attr]
        if not override.is_sweep_override():
            return [override.get_value_element_as_str()]
        return list(islice(override.sweep_string_iterator(), MOST_CHOICES + 1))
    except HydraException as error:
        raise UserError(f"Cannot sweep over {argument}: {str(error).splitlines()[0]}") from error


def is_shipped(bundle: str) -> bool:
    return _is_shipped_file(f"{key_of(bundle)}/{bundle.partition('=')[2]}")


def checked_config(values: dict[str, Any], config_dir: str | None = None) -> RunConfig:
    """Hydra only merges. Keys and types are checked here, since `+` and `++` get past a Hydra schema."""
    _refuse_foreign_keys(values, asdict(RunConfig()), _groups(config_dir))
    return run_config(values)


def as_overrides(values: Mapping[str, Any], config_dir: str | None = None) -> list[str]:
    """Python values as arguments. A key may be dotted, or be a section with a mapping of its own."""
    groups = _groups(config_dir)
    overrides = []
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            overrides += [f"{key}.{name}={_literal(each)}" for name, each in value.items()]
        else:
            overrides.append(f"{key}={value if key.lstrip('+') in groups else _literal(value)}")
    return overrides


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_literal(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value).replace("${", "\\${"))
    if value is None:
        return "null"
    return str(value)


def _set_by(arguments: list[str], config_dir: str | None) -> Settings:
    return as_settings(_compose(arguments, config_dir, defaults=False))


def _compose(arguments: list[str], config_dir: str | None, defaults: bool = True) -> dict[str, Any]:
    """Without `defaults`, the result has only what the arguments set, and its interpolations stay unresolved."""
    # Hydra takes a third of a second, mostly for its own config. So it only chooses files and deletes keys, which is
    # the same for a sweep's runs, and plain settings are merged here as it would merge them.
    after_deletions = max((place + 1 for place, each in enumerate(arguments) if each[0] == "~"), default=0)
    settings = [each for each in arguments[after_deletions:] if each.startswith("++")]
    others = (*arguments[:after_deletions], *(each for each in arguments[after_deletions:] if each not in settings))
    try:
        composed = deepcopy(_by_hydra(others, defaults, config_dir) if config_dir else _of_shipped(others, defaults))
        for setting in map(_parsed, settings):
            OmegaConf.update(composed, setting.key_or_group, deepcopy(setting.value()), merge=True, force_add=True)
        values: Any = OmegaConf.to_container(composed, resolve=defaults, throw_on_missing=defaults)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, TypeError, ValueError) as error:
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"The config cannot be composed: {str(error).split('Config search path')[0]}{cause}") from error
    return values


def _by_hydra(arguments: tuple[str, ...], defaults: bool, config_dir: str | None = None) -> DictConfig:
    experiment = next((each[5:] for each in reversed(arguments) if each.startswith("+exp=")), "default")
    no_options = [{group: None} for group in _groups(None) if group != "exp"]
    store = ConfigStore.instance()
    store.store("asr_train_defaults", asdict(RunConfig()) | {"output_dir": f"exp/{experiment}"})
    store.store("asr_train_empty", {"defaults": [*no_options, "_self_"]})
    with _own_hydra():
        return compose("config" if defaults else "asr_train_empty", [*arguments, *_search_path(config_dir)])


def _search_path(config_dir: str | None) -> list[str]:
    if config_dir:
        return [f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).absolute()}')}]"]
    return []


def _files_in_use(arguments: list[str], config_dir: str | None) -> Any:
    """Hydra's defaults list, for arguments that have been composed."""
    with _own_hydra():
        loader = GlobalHydra.instance().config_loader()
        return loader.compute_defaults_list("config", [*arguments, *_search_path(config_dir)], RunMode.RUN)


def _plain_option(arguments: list[str], config_dir: str | None) -> list[str]:
    choices = _files_in_use(arguments, config_dir).overrides
    option = str(choices.known_choices["model"])
    chooser = choices.override_metadata.get("model")
    if chooser and (chooser.external_override or not _is_shipped_file(chooser.containing_config_path)):
        return []  # the user has chosen it, in an argument or in a file
    return [f"model={option.removesuffix(_RETUNED)}"]


def _base_of(bundles: list[str], config_dir: str | None) -> Base:
    experiments = [each for each in bundles if key_of(each) == "exp"]
    if not experiments:
        return Base()
    if not config_dir:
        return Base(experiments[-1], frozenset(_set_by(experiments[-1:], None)))
    name = ""
    written = set[str]()
    for file in _files_in_use(bundles, config_dir).defaults:  # each comes after those that it builds on
        path = file.config_path.removesuffix(".yaml")
        if _is_shipped_file(path):
            name = f"+exp={path.removeprefix('exp/')}" if path.startswith("exp/") else name
        elif (own := Path(config_dir, f"{path}.yaml")).is_file():
            values: Any = OmegaConf.to_container(OmegaConf.load(own))
            written.update(as_settings(nested({file.package: values}) if file.package else values))
    if not name:
        return Base()
    in_effect = _set_by(experiments, config_dir)
    unchanged = {key for key, value in _set_by([name], None).items() if in_effect.get(key) == value}
    return Base(name, frozenset(unchanged - written))


def _is_shipped_file(path: str) -> bool:
    return (SHIPPED / f"{path}.yaml").is_file()


_of_shipped = lru_cache(_by_hydra)  # a user's own files may change between two calls


@lru_cache(maxsize=1024)
def _parsed(argument: str) -> Override:
    return OverridesParser.create().parse_overrides([argument])[0]


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra can be initialised only once at a time, and our caller may be a Hydra application."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(SHIPPED), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def _groups(config_dir: str | None) -> dict[str, set[str]]:
    """The options of each config group."""
    if config_dir and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir: there is no folder at {config_dir}.")
    groups: dict[str, set[str]] = {}
    for folder in (SHIPPED, *([Path(config_dir)] if config_dir else [])):
        for file in folder.glob("*/**/*.yaml"):
            relative = file.relative_to(folder)
            if (SHIPPED / relative).exists() and (SHIPPED / relative).read_bytes() != file.read_bytes():
                raise UserError(f"{file} has the name of a shipped config, so Hydra would ignore it. Rename it.")
            groups.setdefault(relative.parts[0], set()).add(str(Path(*relative.parts[1:]).with_suffix("")))
    return groups


def _for_hydra(override: str, groups: dict[str, set[str]], family: str) -> str:
    key, equals, value = override.lstrip("+").partition("=")
    if override.startswith("~"):
        return override
    if not equals or not re.fullmatch(r"[\w.-]+", key):
        raise UserError(f"Cannot read the argument '{override}'. Settings are written key=value.")
    if key.startswith("hydra."):
        raise UserError(f"{key}: Hydra's own settings have no effect here. output_dir names the run folder.")
    if key not in groups:
        return f"++{key}={_value_for_hydra(as_typed(key, value, family))}"
    if value not in groups[key]:
        raise UserError(f"{key}={value}: there is no such option. {suggest(value, groups[key])}")
    return f"{'+' if key == 'exp' else ''}{key}={value}"


def _value_for_hydra(value: str) -> str:
    """Adds the quotes that Hydra's grammar wants around commas, brackets, `=` and letters outside ASCII."""
    try:
        if not _parsed(f"key={value}").is_sweep_override():
            return value
    except HydraException:
        pass
    if value[:1] + value[-1:] not in ("[]", "{}"):
        return quoted(value)

    def quote_if_needed(word: re.Match[str]) -> str:
        plain = word[0][0] in "'\"" or re.fullmatch(r"[\w ./+-]*", word[0], re.ASCII)
        if plain:
            return word[0]
        return quoted(word[0].strip())

    return re.sub(r"'[^']*'|\"[^\"]*\"|[^\[\]{},:]+", quote_if_needed, value)


def _refuse_foreign_keys(values: dict[str, Any], defaults: dict[str, Any], groups: dict[str, set[str]]) -> None:
    """A key outside every section is FunASR's, or is misspelt, or lacks its section."""
    known = [*flatten(defaults), *groups, "objective.teacher", "model.dropout", "model.freeze"]
    for key in flatten(values):
        section = key.partition(".")[0]
        if section in defaults:
            continue
        if section == "exp":
            raise UserError("The experiment's file must begin with the line: # @package _global_")
        ours = EQUIVALENTS.get(key) or EQUIVALENTS.get(section)
        if ours:
            raise UserError(f"Unknown key '{key}': that is FunASR's name. Here, use {ours}.")
        by_last_part = {each.rpartition(".")[2]: each for each in known}
        near = difflib.get_close_matches(key, by_last_part, 1, 0.85)
        raise UserError(f"Unknown key '{key}'. {suggest(by_last_part[near[0]] if near else key, known)}")
