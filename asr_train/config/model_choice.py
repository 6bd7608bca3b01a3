"""Chooses the model's config file where a command leaves that open. conf/config.yaml states the rules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from asr_train.config.compose import Composed, DefaultModel, chooses_a_model, compose_command, is_shipped, key_of
from asr_train.config.inheritance import require_trust
from asr_train.config.resolvers import stored_model_section
from asr_train.config.settings import as_settings, is_under
from asr_train.config.stored import latest_config, read_config
from asr_train.core.errors import UserError, some
from asr_train.models.config import ModelConfig
from asr_train.models.families import BUILT_IN, GENERAL, config_class_of
from asr_train.models.locating import locate
from asr_train.storage.run_files import saved_steps


def compose_with_model(
    overrides: Sequence[str], config_dir: str | None, from_config: str | None, trust_code: bool
) -> Composed:
    composed = compose_command(overrides, config_dir)
    if not chooses_a_model(composed, config_dir):
        default_model = _default_model(composed, from_config, trust_code)
        if default_model:
            composed = compose_command(overrides, config_dir, default_model)
        if default_model and default_model.settings:
            return composed
    family = _own_family_of_pretrained(composed)
    if family:
        others = [each for each in overrides if key_of(each) not in ("model", "model.family")]
        return compose_command([f"model={family}", *others], config_dir)
    return composed


def require_files_for_the_family(composed: Composed) -> None:
    """Refuses a config file that is for another model. The schema would name a key that the user has never written."""
    family = _family(composed)
    derived = composed.values.keys() - composed.chosen
    for name, keys in _shipped_keys_by_file(composed):
        inherited = derived.union(keys).intersection(composed.values) - composed.named
        foreign = _keys_that_it_lacks(family, sorted(inherited))
        if foreign:
            raise UserError(
                f"{name} is for another kind of model: it sets {some(foreign)}, which a {family} model lacks. "
                f"Leave out {name}, or choose a model that it is for."
            )


def _shipped_keys_by_file(composed: Composed) -> Iterator[tuple[str, Collection[str]]]:
    """The command's model file and experiment, in that order, each with the keys that it has from shipped files."""
    for bundle, values in composed.bundles.items():
        if key_of(bundle) == "model":
            yield bundle, values if is_shipped(bundle) else ()
    for bundle in composed.bundles:
        if key_of(bundle) == "exp":
            yield composed.base.name or bundle, composed.base.keys


def _default_model(composed: Composed, from_config: str | None, trust_code: bool) -> DefaultModel | None:
    """The model of a config file, of `init_from.path` or of `model.family`. None leaves the one in config.yaml."""
    source: Any = from_config or composed.values.get("init_from.path")
    if from_config:
        section = read_config(Path(from_config)).get("model")
    else:
        section = _without_freezing(stored_model_section(source))

    family = _family(composed)
    names_the_family = "model.family" in composed.chosen
    if section and isinstance(section, dict):
        stored_family = str(section.get("family", ModelConfig.family))
        if not (names_the_family or trust_code):
            require_trust({"model.family": stored_family}, source)
        if not names_the_family or family == stored_family:
            settings = as_settings({"model": section}) | {"model.family": stored_family}
            return DefaultModel(_option_of(stored_family), settings)
    if family == ModelConfig.family:
        return None
    return DefaultModel(_option_of(family), {})


def _without_freezing(section: dict[str, Any]) -> dict[str, Any]:
    """A model's settings without those that froze weights, which were a choice of that run alone."""
    return {name: value for name, value in section.items() if not name.startswith("freeze")}


def _option_of(family: str) -> str:
    if family in BUILT_IN:
        return family
    return "custom"


def _own_family_of_pretrained(composed: Composed) -> str | None:
    """The family, such as whisper, that `model=pretrained` stands for if the named model has one of its own."""
    values = composed.values
    name = values.get("model.pretrained")
    if _family(composed) != GENERAL or not name or not isinstance(name, str):
        return None
    family = _family_of_the_run(composed) or _family_on_the_hub(name, values.get("model.revision"))
    if family == GENERAL:
        return None
    foreign = _keys_that_it_lacks(family, list(values))
    if foreign:
        raise UserError(
            f"{name} is trained as model={family}, which has no setting {foreign[0]}. Its own are in docs/settings.md."
        )
    return family


def _family_of_the_run(composed: Composed) -> str | None:
    """The family of the run that the command resumes, whose source may be gone."""
    run = Path(str(composed.values.get("output_dir")))
    if composed.values.get("resume") != "auto" or not saved_steps(run):
        return None
    config = latest_config(run)
    if config is None:
        return None
    model = as_settings(read_config(config))
    family = model.get("model.family")
    if family in BUILT_IN and "model.pretrained" in model:
        return str(family)
    return GENERAL


def _family_on_the_hub(name: str, revision: Any) -> str:
    try:
        source = locate(name, str(revision) if revision else None, quietly=True)
    except UserError:  # the run says so, and the config can be printed without a network
        return GENERAL
    from asr_train.models import hub  # these import torch
    from asr_train.models.families.creating import family_for

    return family_for(hub.read_config(source))


def _keys_that_it_lacks(family: str, keys: list[str]) -> list[str]:
    known = [f"model.{each.name}" for each in fields(config_class_of(family))]
    return [key for key in keys if is_under(key, ["model"]) and not is_under(key, known)]


def _family(composed: Composed) -> str:
    return str(composed.values.get("model.family", ModelConfig.family))
