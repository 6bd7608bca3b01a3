"""Writes settings.md, commands.md and runtimes.md from the code and descriptions.yaml: python docs/generate.py"""

import argparse
import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import yaml

from asr_train.cli.arguments import command_parser, resume_parser, train_parser
from asr_train.config.checks import checked_config
from asr_train.config.compose import SHIPPED, compose_command
from asr_train.config.settings import nested
from asr_train.core.schema import flatten
from asr_train.export.formats import EXTRAS, FORMATS, MODELS
from asr_train.models.families import BUILT_IN, GENERAL
from asr_train.objectives.config import CONFIGS

DOCS = Path(__file__).resolve().parent
DEFAULT = "conformer"  # the family of the command that names no model
NOTICE = "<!-- Written by generate.py. Change the code or descriptions.yaml, and run: python docs/generate.py -->"
REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)[,}]")  # to another key, in a config file
TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}

SETTINGS_INTRODUCTION = """# Settings

Give these to `asr-train train` as `key=value`, or put them in [an experiment](configuration.md#your-own-experiment).

A default is the value in a command that names no model. Where another family or objective has another default, that
follows. A derived default is computed in `conf/` from the settings that are named with it. Other sizes of the Conformer
and the experiments set their own values, so use `--cfg job` to print those of your command.

## Groups

A group's option is a file in `conf/` that sets several keys at once."""

COMMANDS_INTRODUCTION = """# Commands

Results go to standard output, and progress and warnings to standard error. A mistake ends with status 2 and a message.
No command [writes over your files](faults.md#your-files).

`DATA` is a path or [URL](remote_data.md) in any [format](data.md#formats). `MODEL` is a model folder, a checkpoint, a
run folder, or [a recogniser](architectures.md) from Hugging Face. A run folder stands for its `final/`, or else for its
best checkpoint."""

RUNTIMES_INTRODUCTION = """# Which model goes to which runtime

[Export](export.md) explains each format, and the conditions that some set. What is not listed as carried is lost, and
an export that would lose it is refused until you leave it out."""
HEAD_WORDS = {"ctc": "CTC", "transducer": "a transducer", "decoder": "a decoder"}


class Setting(NamedTuple):
    kind: Any
    default: Any
    derived_from: list[str]


Variants = dict[str, dict[str, Setting]]  # for each family and each objective, its settings by key


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def code_list(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def literal(value: Any) -> str:
    """A value as it is written in a setting."""
    if isinstance(value, str) and value:
        return f"`{value}`"
    return f"`{json.dumps(value, separators=(',', ':'))}`"


def type_words(kind: Any) -> str:
    """The values that a type takes, in words."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is Annotated:
        return parts[1].words
    if origin in (Union, UnionType):
        return "<br>or ".join(type_words(member) for member in parts)
    if origin is Literal:
        return code_list(parts)
    if origin is list and get_origin(parts[0]) is Annotated:
        return f"a list, with each {type_words(parts[0])}"
    if origin is list:
        return "a list"
    return TYPE_WORDS.get(kind, "a mapping")


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The key, type and value of each setting in a config."""
    hints = get_type_hints(type(section), include_extras=True)
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], value


def derivations(family: str) -> dict[str, list[str]]:
    """For each key that a family's config files derive, the keys that it is derived from."""
    found = {}
    for file in ("config.yaml", f"model/{family}.yaml"):
        for key, value in flatten(yaml.safe_load((SHIPPED / file).read_text())).items():
            sources = REFERENCE.findall(str(value))
            if sources:
                found[key] = list(dict.fromkeys(sources))
    return found


def variants() -> Variants:
    """The settings of the default command, and of the command that chooses each other family or objective."""
    commands = {family: [f"model={family}"] for family in BUILT_IN}
    commands[DEFAULT] = []
    commands[GENERAL].append("model.pretrained=REQUIRED")
    commands |= {name: [f"objective={name}"] for name in CONFIGS}
    found = {}
    for name, arguments in commands.items():
        config = checked_config(nested(compose_command(arguments, None).values))
        derived = derivations(config.model.family)
        found[name] = {key: Setting(kind, value, derived.get(key, [])) for key, kind, value in leaves(config)}
    return found


def described(section: dict[str, Any], key: str, settings: Variants) -> dict[str, Setting]:
    """The setting of that key in each variant for which the section describes it."""
    names = section.get("for", settings)
    return {name: settings[name][key] for name in names if key in settings[name]}


def mismatches(sections: list[dict[str, Any]], settings: Variants) -> list[str]:
    """Each description without a setting, and each setting without exactly one description."""
    problems = set()
    counts: dict[tuple[str, str], int] = defaultdict(int)
    for section in sections:
        for key in section["keys"]:
            names = described(section, key, settings)
            if not names:
                problems.add(f"{key} is described under '{section['title']}', but there is no such setting.")
            for name in names:
                counts[name, key] += 1
    for name, keys in settings.items():
        for key in keys:
            is_the_default_models = name in CONFIGS and key.startswith("model.")
            if counts[name, key] != 1 and not is_the_default_models:
                problems.add(f"{key} needs one description in descriptions.yaml, and has {counts[name, key]}.")
    return sorted(problems)


def default_words(by_variant: dict[str, Setting]) -> str:
    """The first variant's default, and then those that differ from it."""
    first = next(iter(by_variant.values()))
    words = literal(first.default)
    if first.derived_from:
        words += f", derived from {code_list(first.derived_from)}"
    others = defaultdict(list)
    for name, setting in by_variant.items():
        if setting.default != first.default:
            others[literal(setting.default)].append(name)
    return "<br>".join([words, *(f"{', '.join(names)}: {value}" for value, names in others.items())])


def groups_table() -> str:
    """The options of each config group."""
    defaults = {}
    for entry in yaml.safe_load((SHIPPED / "config.yaml").read_text())["defaults"]:
        if isinstance(entry, dict):
            defaults |= entry
    rows = []
    for folder in sorted(path for path in SHIPPED.iterdir() if path.is_dir()):
        argument = f"`{folder.name}=`"
        if folder.name not in defaults:
            argument = f"`+{folder.name}=`"
        options = sorted(file.stem for file in folder.glob("*.yaml"))
        default = defaults.get(folder.name)
        rows.append([argument, literal(default) if default else "", code_list(options)])
    return table(["Group", "Default", "Options"], rows)


def settings_page(sections: list[dict[str, Any]], settings: Variants) -> str:
    parts = [NOTICE, SETTINGS_INTRODUCTION, groups_table()]
    for section in sections:
        rows = []
        for key, meaning in section["keys"].items():
            by_variant = described(section, key, settings)
            kind = next(iter(by_variant.values())).kind
            rows.append([f"`{key}`", default_words(by_variant), type_words(kind), meaning])
        parts.append(f"## {section['title']}")
        parts.append(table(["Key", "Default", "Takes", "Meaning"], rows))
    return "\n\n".join(parts) + "\n"


def arguments_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """A parser's arguments, with the positional ones first. argparse has no public way to list them."""
    actions = [action for action in parser._actions if action.dest != "help"]  # noqa: SLF001
    return sorted(actions, key=lambda action: bool(action.option_strings))


def parsers() -> dict[str, argparse.ArgumentParser]:
    """The parser of each command."""
    (commands,) = arguments_of(command_parser())
    return {**commands.choices, "train": train_parser(may_launch=True), "resume": resume_parser()}


def argument_row(action: argparse.Action) -> tuple[str, str]:
    """How an argument is written, and its help."""
    value = action.metavar or action.dest.upper()
    if action.choices and not action.metavar:
        value = "|".join(map(str, action.choices))
    words = [", ".join(action.option_strings)]
    if action.nargs != 0:
        words.append(value)
    written = " ".join(words).strip()
    if action.nargs in ("+", "*"):
        written += "..."
    if action.nargs in ("?", "*"):
        written = f"[{written}]"
    meaning = (action.help or "").replace("<", "&lt;")
    begins_with_name = re.match(r"\w+_", meaning) or meaning.partition(" ")[0] in (action.choices or ())
    if not begins_with_name:  # a name such as ctc_beam or hf keeps its case
        meaning = meaning[:1].upper() + meaning[1:]
    return f"`{written}`", meaning


def commands_page(notes: dict[str, str]) -> str:
    commands = parsers()
    rows = {name: list(map(argument_row, arguments_of(parser))) for name, parser in commands.items()}
    users = defaultdict(list)
    for name in commands:
        for row in rows[name]:
            users[row].append(name)
    shared = defaultdict(list)  # options by the commands that all take them
    for row, names in users.items():
        if len(names) > 2 and row[0].startswith("`-"):
            shared[tuple(names)].append(row)

    parts = [NOTICE, COMMANDS_INTRODUCTION]
    for name, parser in commands.items():
        shown = [action for action in arguments_of(parser) if action.required or not action.option_strings]
        usage = " ".join(argument_row(action)[0].strip("`") for action in shown)
        description = parser.description.replace("<", "&lt;")
        parts += [f"## {name}", f"```bash\nasr-train {name} {usage}\n```", description, notes[name]]
        own = [row for row in rows[name] if tuple(users[row]) not in shared or not row[0].startswith("`-")]
        parts.append(table(["Argument", "Meaning"], own))
        if len(own) < len(rows[name]):
            parts.append("It also takes [shared options](#shared-options).")
    parts.append("## Shared options")
    parts.append("Those for reading and decoding mean what the [settings](settings.md) of the same names do.")
    for names, options in shared.items():
        parts.append(table([f"Of {code_list(names)}", "Meaning"], options))
    return "\n\n".join(parts) + "\n"


def runtimes_page() -> str:
    rows = []
    for name, entry in FORMATS.items():
        takes = "<br>".join(MODELS[kind] for kind in entry.takes)
        carries = [f"`{method}`" for method in entry.methods if not method.endswith("greedy")]
        for key, heads in entry.carries.items():
            carries.append(f"{EXTRAS[key].capitalize()}, for {' or '.join(HEAD_WORDS[head] for head in heads)}")
        has_int8 = "Yes" if "int8" in entry.options else "No"
        rows.append([f"`{name}`", entry.runtime, takes, "<br>".join(carries) or "Nothing", has_int8, entry.lacks])
    header = ["`--format`", "Runtime", "Takes", "Carries, beside greedy search", "`--int8`", "What differs"]
    return "\n\n".join([NOTICE, RUNTIMES_INTRODUCTION, table(header, rows)]) + "\n"


def pages() -> dict[Path, str]:
    """The text of each generated page."""
    descriptions = yaml.safe_load((DOCS / "descriptions.yaml").read_text())
    settings = variants()
    problems = mismatches(descriptions["settings"], settings)
    for name in sorted(descriptions["commands"].keys() ^ parsers().keys()):
        problems.append(f"The command {name} must be both in the parser and in descriptions.yaml.")
    if problems:
        raise ValueError("\n".join(problems))
    return {
        DOCS / "settings.md": settings_page(descriptions["settings"], settings),
        DOCS / "commands.md": commands_page(descriptions["commands"]),
        DOCS / "runtimes.md": runtimes_page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
