"""Composes a command's overrides with the config files, through Hydra."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from functools import cache, lru_cache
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

from asr_train.config.override_quoting import as_typed, quoted, require_text_as_written
from asr_train.config.resolvers import RESOLVERS
from asr_train.config.schema import RunConfig
from asr_train.config.settings import Settings, as_settings, nested
from asr_train.core.errors import UserError, suggest
from asr_train.models.config import ModelConfig


def _shipped_folder() -> Path:
    """conf/, which a wheel has inside the package and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    if (package / "conf").is_dir():
        return package / "conf"
    return package.parent / "conf"


SHIPPED = _shipped_folder()
MOST_CHOICES = 1000  # in a sweep
# The files of these groups bundle many values. Those of the other groups only make a choice, such as optim=muon.
_BUNDLE_GROUPS = ("exp", "model", "tokenizer")

for _name, _resolver in RESOLVERS.items():
    OmegaConf.register_new_resolver(_name, _resolver, replace=True)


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

    @property
    def chosen(self) -> set[str]:
        """The keys that an argument or a file that it names has set."""
        return self.named.union(*self.bundles.values())


class DefaultModel(NamedTuple):
    """The model of a command that chooses none, in place of the one in config.yaml."""

    option: str
    settings: Settings  # on top of that option's file


def compose_command(
    overrides: Sequence[str], config_dir: str | None, default_model: DefaultModel | None = None
) -> Composed:
    groups = config_groups(config_dir)
    beneath = [f"model={default_model.option}"] if default_model else []
    arguments = [_for_hydra(override, groups, ModelConfig.family) for override in overrides]
    config = _merged([*beneath, *arguments], config_dir)

    # A class of the user's may have more settings that take text.
    family = _family_of(config)
    requoted = [_for_hydra(override, groups, family) for override in overrides]
    if requoted != arguments:
        arguments = requoted
        config = _merged([*beneath, *arguments], config_dir)
    if config_dir:
        for file in sorted(Path(config_dir).glob("*/**/*.yaml")):
            require_text_as_written(file, family)

    bundles = _bundles_among(arguments)
    others = [each for each in arguments if not _is_deletion(each) and each not in bundles]
    composed = Composed(
        values={},
        named=set(_set_by(others, config_dir)),
        bundles={each: _set_by([each], config_dir) for each in bundles},
        typed=set(map(key_of, arguments)),
        base=_base_of(bundles, config_dir),
    )
    with _explaining_errors():
        if default_model:
            for key in default_model.settings.keys() - composed.chosen:
                OmegaConf.update(config, key, _uninterpolated(default_model.settings[key]), force_add=True)
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return composed._replace(values=as_settings(values))


def chooses_a_model(composed: Composed, config_dir: str | None) -> bool:
    """Whether an argument or an experiment's file chooses an option of the group `model`."""
    if "model" in composed.typed:
        return True
    if not config_dir:  # a shipped experiment sets the family only through that group
        return any("model.family" in values for values in composed.bundles.values())
    return "model" in _files_in_use(list(composed.bundles), config_dir).overrides.override_metadata


def key_of(argument: str) -> str:
    return argument.lstrip("+~").partition("=")[0]


def hydras_choices(argument: str, config_dir: str | None) -> list[str]:
    """The values of a sweep that is written as one of Hydra's functions, such as `range(3)` or `glob(*)`."""
    key, _, value = argument.lstrip("+").partition("=")
    try:
        override = _parsed(f"{key}={value}")
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            options = sorted(config_groups(config_dir).get(key, ()))
            return override.value().filter(options)  # type: ignore[union-attr]
        if not override.is_sweep_override():
            return [override.get_value_element_as_str()]
        return list(islice(override.sweep_string_iterator(), MOST_CHOICES + 1))
    except HydraException as error:
        raise UserError(f"Cannot sweep over {argument}: {str(error).splitlines()[0]}") from error


def is_shipped(bundle: str) -> bool:
    option = bundle.partition("=")[2]
    return _is_shipped_file(f"{key_of(bundle)}/{option}")


def config_groups(config_dir: str | None) -> dict[str, set[str]]:
    """The options of each config group."""
    folders = [SHIPPED]
    if config_dir:
        if not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder at {config_dir}.")
        folders.append(Path(config_dir))
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            relative = file.relative_to(folder)
            shipped = SHIPPED / relative
            if shipped.exists() and shipped.read_bytes() != file.read_bytes():
                raise UserError(f"{file} has the name of a shipped config, so Hydra would ignore it. Rename it.")
            group, *option = relative.with_suffix("").parts
            groups.setdefault(group, set()).add("/".join(option))
    return groups


def as_overrides(values: Mapping[str, Any], config_dir: str | None = None) -> list[str]:
    """Python values as arguments. A key may be dotted, or be a section with a mapping of its own."""
    groups = config_groups(config_dir)
    overrides = []
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            overrides += [f"{key}.{name}={_literal(each)}" for name, each in value.items()]
        elif key.lstrip("+") in groups:
            overrides.append(f"{key}={value}")
        else:
            overrides.append(f"{key}={_literal(value)}")
    return overrides


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_literal(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, str | os.PathLike):
        return quoted(_uninterpolated(os.fspath(value)))
    if value is None:
        return "null"
    return str(value)


def _uninterpolated(value: Any) -> Any:
    """The value with each `${` escaped, so that stored text reads no other setting and no environment variable."""
    if isinstance(value, Mapping):
        return {name: _uninterpolated(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_uninterpolated(each) for each in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def _is_deletion(argument: str) -> bool:
    return argument.startswith("~")


def _bundles_among(arguments: list[str]) -> list[str]:
    return [each for each in arguments if not _is_deletion(each) and key_of(each) in _BUNDLE_GROUPS]


def _family_of(config: DictConfig) -> str:
    with _explaining_errors():
        return str(OmegaConf.select(config, "model.family", default=ModelConfig.family))


def _set_by(arguments: list[str], config_dir: str | None) -> Settings:
    """What these arguments set, with interpolations unresolved. What a shipped file derives is only a default."""
    values: Any = OmegaConf.to_container(_merged(arguments, config_dir, defaults=False))
    derived = _shipped_text()
    return {key: value for key, value in as_settings(values).items() if not _is_derived(value, derived)}


def _is_derived(value: Any, shipped_text: str) -> bool:
    return isinstance(value, str) and value.startswith("${asr.") and value in shipped_text


@cache
def _shipped_text() -> str:
    return "".join(file.read_text(encoding="utf-8") for file in SHIPPED.rglob("*.yaml"))


def _merged(arguments: list[str], config_dir: str | None, defaults: bool = True) -> DictConfig:
    """The unresolved config. Without `defaults`, it has only what the arguments set."""
    # Hydra takes a third of a second, mostly for its own config. So it only chooses files and deletes keys, which is
    # the same for a sweep's runs, and plain settings are merged here as it would merge them.
    deletions = [place for place, each in enumerate(arguments) if _is_deletion(each)]
    after_deletions = max(deletions, default=-1) + 1
    settings = [each for each in arguments[after_deletions:] if each.startswith("++")]
    choices = [each for each in arguments[after_deletions:] if each not in settings]
    for_hydra = (*arguments[:after_deletions], *choices)
    with _explaining_errors():
        if config_dir:  # a user's own files may change between two calls
            config = _by_hydra(for_hydra, defaults, config_dir)
        else:
            config = deepcopy(_of_shipped(for_hydra, defaults))
        for setting in map(_parsed, settings):
            OmegaConf.update(config, setting.key_or_group, deepcopy(setting.value()), merge=True, force_add=True)
    return config


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, TypeError, ValueError) as error:
        message = str(error).split("Config search path")[0]
        if error.__cause__:
            message += f" {error.__cause__}"
        raise UserError(f"The config cannot be composed: {message}") from error


def _by_hydra(arguments: tuple[str, ...], defaults: bool, config_dir: str | None = None) -> DictConfig:
    experiments = [each.removeprefix("+exp=") for each in arguments if each.startswith("+exp=")]
    name = experiments[-1] if experiments else "default"
    no_options = [{group: None} for group in config_groups(None) if group != "exp"]
    store = ConfigStore.instance()
    store.store("asr_train_defaults", asdict(RunConfig()) | {"output_dir": f"exp/{name}"})
    store.store("asr_train_empty", {"defaults": [*no_options, "_self_"]})
    root = "config" if defaults else "asr_train_empty"
    with _own_hydra():
        return compose(root, [*arguments, *_search_path(config_dir)])


_of_shipped = lru_cache(_by_hydra)


def _search_path(config_dir: str | None) -> list[str]:
    if not config_dir:
        return []
    url = f"file://{Path(config_dir).absolute()}"
    return [f"hydra.searchpath=[{quoted(url)}]"]


def _files_in_use(arguments: list[str], config_dir: str | None) -> Any:
    """Hydra's defaults list, for arguments that have been composed."""
    with _own_hydra():
        loader = GlobalHydra.instance().config_loader()
        return loader.compute_defaults_list("config", [*arguments, *_search_path(config_dir)], RunMode.RUN)


def _base_of(bundles: list[str], config_dir: str | None) -> Base:
    experiments = [each for each in bundles if key_of(each) == "exp"]
    if not experiments:
        return Base()
    if not config_dir:
        return Base(experiments[-1], frozenset(_set_by(experiments[-1:], None)))
    name = ""
    written: set[str] = set()  # in the user's files
    for file in _files_in_use(bundles, config_dir).defaults:  # each comes after those that it builds on
        path = file.config_path.removesuffix(".yaml")
        own = Path(config_dir, f"{path}.yaml")
        if _is_shipped_file(path):
            if path.startswith("exp/"):
                name = f"+exp={path.removeprefix('exp/')}"
        elif own.is_file():
            values: Any = OmegaConf.to_container(OmegaConf.load(own))
            if file.package:
                values = nested({file.package: values})
            written.update(as_settings(values))
    if not name:
        return Base()
    in_effect = _set_by(experiments, config_dir)
    unchanged = {key for key, value in _set_by([name], None).items() if in_effect.get(key) == value}
    return Base(name, frozenset(unchanged - written))


def _is_shipped_file(path: str) -> bool:
    return (SHIPPED / f"{path}.yaml").is_file()


@lru_cache(maxsize=1024)
def _parsed(argument: str) -> Override:
    return OverridesParser.create().parse_overrides([argument])[0]


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra with our config folder. It can be initialised only once at a time, and our caller may be using it."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(SHIPPED), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def _for_hydra(override: str, groups: dict[str, set[str]], family: str) -> str:
    if _is_deletion(override):
        return override
    key, equals, value = override.lstrip("+").partition("=")
    if not equals or not re.fullmatch(r"[\w.-]+", key):
        raise UserError(f"Cannot read the argument '{override}'. Settings are written key=value.")
    if key.startswith("hydra."):
        raise UserError(f"{key}: Hydra's own settings have no effect here. output_dir names the run folder.")
    if key not in groups:
        return f"++{key}={_value_for_hydra(as_typed(key, value, family))}"
    if key == "model" and "/" in value and value not in groups[key]:
        raise UserError(f"model={value}: there is no such option. Write model=pretrained model.pretrained={value}.")
    if value not in groups[key]:
        raise UserError(f"{key}={value}: there is no such option. {suggest(value, groups[key])}")
    if key == "exp":
        return f"+exp={value}"
    return f"{key}={value}"


def _value_for_hydra(value: str) -> str:
    """The value with the quotes that Hydra's grammar wants around commas, brackets, `=` and letters outside ASCII."""
    try:
        if not _parsed(f"key={value}").is_sweep_override():
            return value
    except HydraException:
        pass
    if value[:1] + value[-1:] not in ("[]", "{}"):
        return quoted(value)

    def quote_if_needed(match: re.Match[str]) -> str:
        word = match[0]
        if word[0] in "'\"" or re.fullmatch(r"[\w ./+-]*", word, re.ASCII):
            return word
        return quoted(word.strip())

    return re.sub(r"'[^']*'|\"[^\"]*\"|[^\[\]{},:]+", quote_if_needed, value)
