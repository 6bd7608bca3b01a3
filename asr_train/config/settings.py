"""A config as a flat mapping of dotted keys, the form in which configs are compared and merged."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr_train.config.schema import RunConfig
from asr_train.storage.paths import exists

Settings = dict[str, Any]

OPEN_SECTIONS = ("model", "objective")  # their keys depend on the family or the objective
OF_ONE_COMMAND = ("resume", "data.reindex", "train.max_minutes")  # a resumed run never takes these over
# A job that is queued again may have other values for these, and is still the same command.
OF_THE_MACHINE = (
    *OF_ONE_COMMAND,
    "output_dir",
    "device",
    "deepspeed",
    "fsdp",
    "activation_checkpointing",
    "compile",
    "compile_backend",
    "shard_inference",
    "train.accum_grad",
    "train.keep_frozen_mb",
    "data.num_workers",
    "data.keep_audio_mb",
    "data.cache_dir",
    "data.retry_seconds",
    "data.skip_missing",
    "checkpoint.interval",
    "checkpoint.minutes",
    "checkpoint.background",
    "train.startup_timeout_seconds",
    "train.step_timeout_seconds",
    "train.save_timeout_seconds",
    "train.estimate_time",
    "checkpoint.check_space",
)
OF_THE_UPDATES = ("optim", "schedule", "train.grad_clip")  # a resumed run may change these, and so its result
_PATH_KEYS = (
    "data.train",
    "data.valid",
    "data.keep",
    "data.unlabelled",
    "labelling.teacher",
    "data.audio_root",
    "data.augment.noise_dir",
    "data.augment.reverb_dir",
    "init_from.path",
    "tokenizer.path",
    "decoding.lm",
    "deepspeed.config",
    "objective.teacher",
    "objective.reference",
    "resume",
    "output_dir",
)


def as_settings(values: Mapping[str, Any]) -> Settings:
    """Nested values as dotted keys. A setting whose value is a mapping, such as optim.lr_scales, stays whole."""
    return _flattened(values, asdict(RunConfig()), "")


def _flattened(section: Mapping[str, Any], defaults: Any, prefix: str) -> Settings:
    if not isinstance(defaults, Mapping):
        defaults = {}
    flat = {}
    for name, value in section.items():
        key = f"{prefix}{name}"
        if _is_section(key, value, defaults.get(name)):
            flat.update(_flattened(value, defaults.get(name), f"{key}."))
        else:
            flat[key] = value
    return flat


def _is_section(key: str, value: Any, default: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if key in OPEN_SECTIONS or (isinstance(default, Mapping) and default):
        return True
    has_field_names = bool(value) and all(str(name).isidentifier() for name in value)
    return is_under(key, OPEN_SECTIONS) and has_field_names


def nested(settings: Settings) -> dict[str, Any]:
    """Dotted keys as nested values. A value that stands where a section should be is kept, for the schema to name."""
    values: dict[str, Any] = {}
    for key, value in sorted(settings.items(), key=lambda item: -item[0].count(".")):
        *sections, name = key.split(".")
        node = values
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return values


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def as_seen_from_here(settings: Settings, origin: Path, more_keys: Collection[str] = ()) -> Settings:
    """Makes the paths absolute that were written relative to another working directory.

    A value that names nothing there stays as it is, since it may be a name on Hugging Face or a word such as `auto`.
    """

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(each) for each in value]
        if isinstance(value, Mapping):  # a corpus with settings of its own
            return {key: moved(each) if key in ("path", "audio_root") else each for key, each in value.items()}
        if isinstance(value, str) and value and exists(origin / value):
            return str(origin / value)
        return value

    if origin.resolve() == Path.cwd().resolve():
        return settings
    paths = {key: moved(value) for key, value in settings.items() if key in (*_PATH_KEYS, *more_keys)}
    cache = settings.get("data.cache_dir")
    if isinstance(cache, str) and not cache.startswith("~"):  # it need not exist yet
        paths["data.cache_dir"] = str(origin / cache)
    return settings | paths
