"""Keeps text as it was typed. Hydra and YAML would read the folder 2027_01_15 as a number, and 1e3 or true too."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import kinds_at
from asr_train.models.families import BUILT_IN, config_class_of
from asr_train.objectives.config import CONFIGS

_WORD = re.compile(r"""(?:([\w.-]+)\s*:\s*)?('[^']*'|"[^"]*"|\$\{[^}]*\}|[^\[\]{},:\s][^\[\]{},:]*)""")
_NO_TEXT = re.compile(r"true|false|[-+]?(nan|inf|[\d_.]+(e[-+]?[\d_]+)?)", re.IGNORECASE)


def quoted(text: str) -> str:
    """The text in quotes, by Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda end: end[1] * 2 + (end[2] and "\\'"), text) + "'"


def as_typed(key: str, value: str, family: str) -> str:
    """Quotes whatever is text for this key. `null`, quotes, escapes and `${...}` keep their meaning."""

    def entry(word: re.Match[str]) -> str:
        name = word[1]
        text = word[2].rstrip()
        entry_key = f"{key}.{name}" if name else key
        is_text = _NO_TEXT.fullmatch(text) and str in _kinds(entry_key, family)
        if is_text:
            return word[0].removesuffix(word[2]) + quoted(text)
        return word[0]

    if re.search(r"^null$|^'.*'$|^\".*\"$|\\", value, re.DOTALL | re.IGNORECASE) and not value.startswith(("[", "{")):
        return value
    if not _NO_TEXT.fullmatch(value) and re.fullmatch(r"[\w./-]*", value):
        return value
    kinds = _kinds(key, family)
    if value[:1] + value[-1:] in ("[]", "{}") and kinds - {type(None)} != {str}:
        return _WORD.sub(entry, value)
    if str in kinds and "${" not in value:
        return quoted(value)
    return value


def require_text_as_written(file: Path, family: str, is_whole_config: bool = False) -> None:
    """Refuses a file in which YAML would change a setting's text, as it reads 007 as 7."""
    with suppress(OSError, yaml.YAMLError, RecursionError):  # whoever reads the file says what is wrong with it
        text = file.read_bytes()
        section = file.parent.name
        if is_whole_config or b"@package _global_" in text:
            section = ""
        for key, node in _scalars(yaml.compose(text, yaml.SafeLoader), section, set()):
            is_respelt = node.tag.endswith(":int") and not re.fullmatch(r"0|-?[1-9]\d*", node.value)
            if is_respelt and str in _kinds(key, family):
                raise UserError(f"{file}: YAML reads {key}: {node.value} as a number. Put it in quotes.")


def _scalars(node: Any, key: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(node) in seen:  # an anchor's aliases
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        yield key, node
    elif isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            yield from _scalars(entry, key, seen)
    elif isinstance(node, yaml.MappingNode):
        for name, entry in node.value:
            yield from _scalars(entry, f"{key}.{name.value}".lstrip("."), seen)


def _kinds(key: str, family: str) -> set[Any]:
    """The types that a key may have, in any built-in family or objective: a resumed run's are not known yet."""
    section, *path = key.split(".")
    if section == "objective":
        return {kind for config in CONFIGS.values() for kind in kinds_at(config, path)}
    if section == "model":
        return {kind for each in {family, *BUILT_IN} for kind in kinds_at(config_class_of(each), path)}
    return kinds_at(RunConfig, [section, *path])
