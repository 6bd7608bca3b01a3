"""A Hugging Face data set in a folder: from `save_to_disk`, or Parquet files as a repository on the Hub keeps them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.formats import arrow_tables, text_files, unread
from asr_train.data.formats.source import Source
from asr_train.data.formats.splits import UNNAMED, USUAL_NAMES, chosen_split
from asr_train.data.formats.text_files import Record

_SUFFIXES = (".parquet", ".arrow")
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-(\d{5})")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(USUAL_NAMES)})(?![a-z])", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
_MOST_CARD_CHARACTERS = 1 << 22
_DEFAULT = "default"

Splits = dict[str, list[Path]]


def recognises(source: Source) -> bool:
    """By the start of its tree, since a folder of loose audio may hold millions of files."""
    if not source.path.is_dir():
        return False
    for path in source.walk():
        if path.suffix.lower() in (*_SUFFIXES, *source.options.audio_suffixes):
            return path.suffix.lower() in _SUFFIXES
    return False


def read(source: Source) -> Iterator[Utterance]:
    files = [path for path in source.walk() if path.suffix.lower() in _SUFFIXES]
    subsets = _from_card(source, files) or _from_names(source, files)
    for path in _complete(chosen_split(source, _chosen_subset(source, subsets))):
        if not arrow_tables.is_table(path):
            raise unread.refusal(path) or UserError(f"{path} is neither Parquet nor Arrow. Fetch it again.")
        yield from arrow_tables.read(source.at(path))


def _chosen_subset(source: Source, subsets: dict[str, Splits]) -> Splits:
    source.dependencies.used_options.add("subset")
    name = source.options.subset or (next(iter(subsets)) if len(subsets) == 1 else _DEFAULT)
    if name in subsets:
        return subsets[name]
    if source.options.subset:
        raise UserError(f"{source.path} has no subset '{name}'. {suggest(name, subsets)}")
    raise UserError(
        f"{source.path} has the subsets {some(sorted(subsets), 30)}. Name one with data.subset, or --subset."
    )


def _from_names(source: Source, files: list[Path]) -> dict[str, Splits]:
    """Knows SPLIT/state.json, SUBSET/SPLIT-00000-of-00002.parquet, SUBSET/SPLIT/0.parquet and their shorter forms."""
    subsets: dict[str, Splits] = defaultdict(lambda: defaultdict(list))
    saved = {folder: _saved_files(source, folder) for folder in {path.parent for path in files}}
    for path in files:
        folders = [name for name in path.relative_to(source.path).parts[:-1] if name != "data"]
        numbered = _NUMBERED.match(path.name)
        word = _SPLIT_WORD.search(path.stem)
        listed = saved[path.parent]
        if listed is not None:
            if path.name not in listed:  # `datasets` caches the results of `map` beside the data
                continue
            split = folders.pop() if folders else UNNAMED
        elif folders and _SPLIT_WORD.search(folders[-1]):
            split = folders.pop()
        else:
            split = numbered[1] if numbered and numbered[1] != "data" else word[1] if word else UNNAMED
        subsets["/".join(folders) or _DEFAULT][split].append(path)
    for splits in (each for each in subsets.values() if len(each) > 1):
        for path in splits.pop(UNNAMED, []):  # beside named ones, it cannot be taken for training data
            splits[path.stem.rstrip("0123456789_-.") or path.stem].append(path)
    return subsets


def _saved_files(source: Source, folder: Path) -> set[str] | None:
    """Those that `save_to_disk` wrote, if it wrote this folder."""
    path = source.watch(folder / "state.json")
    if not path.is_file():
        return None
    state = Record(text_files.json_document(path), path, 1)
    names = {each.required("filename") for each in state.records("_data_files")}
    missing = sorted(name for name in names if not (folder / name).is_file())
    if missing:
        raise UserError(f"{folder} lacks {some(missing)}, which its state.json lists.")
    return names


def _from_card(source: Source, files: list[Path]) -> dict[str, Splits]:
    """By the `configs` at the top of README.md. Those of which no file was downloaded are left out."""
    card = source.watch(source.path / "README.md")
    if not card.is_file():
        return {}
    with text_files.open_text(card) as file:
        found = _FRONT_MATTER.match(file.read(_MOST_CARD_CHARACTERS))
    try:
        top = Record(yaml.safe_load(found[1]) or {}, card, 1) if found else Record({}, card, 1)
    except (yaml.YAMLError, RecursionError, AttributeError) as error:
        raise UserError(f"{card} starts with YAML that cannot be read. Mend it, or name a folder within.") from error
    subsets: dict[str, Splits] = defaultdict(lambda: defaultdict(list))
    for config in top.records("configs"):
        folder = source.path / (config.label("data_dir") or "")
        name = config.label("config_name") or _DEFAULT
        for split, pattern in _patterns(config):
            whole = str(folder / pattern).replace("**/", "*")
            for path in (path for path in files if fnmatchcase(str(path), whole)):
                subsets[name][split].append(path)
        if config.flag("default") and name in subsets:
            subsets[_DEFAULT] = subsets[name]
    return subsets


def _patterns(config: Record) -> Iterator[tuple[str, str]]:
    entries = config.values.get("data_files") or []
    for entry in entries if isinstance(entries, list) else [entries]:
        named = config.nested(entry if isinstance(entry, dict) else {"path": entry})
        paths = named.values.get("path")
        for path in paths if isinstance(paths, list) else [paths]:
            yield named.label("split") or UNNAMED, config.nested({"path": path}).required("path")


def _complete(files: list[Path]) -> list[Path]:
    """A download that stopped must not pass for the whole."""
    groups = defaultdict(list)
    for path in files:
        numbered = _NUMBERED.match(path.name)
        if numbered:
            groups[path.parent, numbered[1], int(numbered[2])].append(path)
    for (folder, split, total), present in groups.items():
        if len(present) < total:
            raise UserError(
                f"{folder} has {len(present)} of the {total} files of '{split}'. Fetch the others, or name those to "
                f"read, as in {split}-{{00000..00003}}-of-{total:05d}{present[0].suffix}."
            )
    return files
