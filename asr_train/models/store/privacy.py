"""Finds what is local in a model's description, and removes it from the files that other libraries write."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asr_train.storage.files import read_json
from asr_train.storage.local_paths import is_label
from asr_train.storage.writing import write_json

_NAMES_A_SOURCE = ("_name_or_path", "name_or_path")


def is_hub_name(source: str) -> bool:
    """Whether a recorded source is on the Hub. A folder is recorded by its absolute path, or by that path's label."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) is not None


def with_paths_replaced(values: dict[str, Any], replace: Callable[[str], str]) -> dict[str, Any]:
    """The values of a model.json, with `replace` applied to each local path or label of one."""
    on_the_hub = set(filter(is_hub_name, values["sources"].values()))

    def replace_source(source: str) -> str:
        # A relative path looks like a Hub name, so only what the run found on the Hub counts as one.
        if source.partition("@")[0] in on_the_hub:
            return source
        return replace(source)

    def replace_setting(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_setting(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(replace_setting, value))
        if is_place(value):
            return replace(value)
        return value

    model = replace_setting(values["model"])
    is_pretrained = {"pretrained", "revision"} <= model.keys()
    for key in ("pretrained", "encoder"):
        if is_pretrained and isinstance(model.get(key), str):
            model[key] = replace_source(values["model"][key])
    changes = {"model": model, "sources": {part: replace_source(each) for part, each in values["sources"].items()}}
    if values["excluded"]:
        changes["excluded"] = values["excluded"] | {"source": replace(values["excluded"]["source"])}
    lm = values["decoding"].get("lm") or ""
    if is_label(lm) or Path(lm).is_absolute():  # else it is a file in the model's folder
        changes["decoding"] = values["decoding"] | {"lm": replace(lm)}
    return values | changes


def is_place(value: Any) -> bool:
    """Whether a value is an absolute path, a URL or a label. A prompt such as `/no_think Transcribe.` is none."""
    if not isinstance(value, str):
        return False
    return is_label(value) or re.match(r"/[^/\s]+/|~/|\w+://\S+$", value) is not None


def clean_configs(folder: Path) -> None:
    """Removes paths from the configs of transformers, which keep those that they were once loaded from."""
    for file in folder.rglob("*config.json"):
        values = read_json(file)
        cleaned = _without_paths(values)
        if cleaned != values:
            write_json(file, cleaned)


def _without_paths(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    kept = {}
    for key, value in values.items():
        names_a_file = key.endswith(("_file", "_path", "_dir")) and is_place(value)
        if key not in _NAMES_A_SOURCE and not names_a_file:
            kept[key] = _without_paths(value)
    return kept
