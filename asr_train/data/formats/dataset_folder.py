"""A Hugging Face data set in a folder: from `save_to_disk`, or Parquet files as a repository on the Hub keeps them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import yaml

from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.formats import arrow_tables, text_files, unread
from asr_train.data.formats.source import DataSource, Format, has_audio_suffix
from asr_train.data.formats.splits import UNNAMED, USUAL_NAMES, chosen_split
from asr_train.data.formats.text_files import Record
from asr_train.storage.paths import DataPath

_SUFFIXES = (".parquet", ".arrow")
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-(\d{5})")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(USUAL_NAMES)})(?![a-z])", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
_MOST_CARD_CHARACTERS = 1 << 22
_DEFAULT = "default"

Splits = dict[str, list[DataPath]]


def recognises(source: DataSource) -> bool:
    """Whether a table comes before any audio in the folder's tree. A folder of loose audio may hold millions."""
    if not source.path.is_dir():
        return False
    for path in source.files():
        if path.suffix.lower() in _SUFFIXES:
            return True
        if has_audio_suffix(path):
            return False
    return False


def read(source: DataSource) -> Iterator[Utterance]:
    files = [path for path in source.files() if path.suffix.lower() in _SUFFIXES]
    subsets = _from_card(source, files) or _from_names(source, files)
    chosen = chosen_split(source, _chosen_subset(source, subsets))
    _require_complete(chosen)
    for path in chosen:
        if not arrow_tables.is_table(path):
            raise unread.refusal(path) or UserError(f"{path} is neither Parquet nor Arrow. Fetch it again.")
        yield from arrow_tables.read(source.at(path))


def _chosen_subset(source: DataSource, subsets: dict[str, Splits]) -> Splits:
    source.dependencies.used_options.add("subset")
    named = source.options.subset
    if named:
        if named not in subsets:
            raise UserError(f"{source.path} has no subset '{named}'. {suggest(named, subsets)}")
        return subsets[named]
    if len(subsets) == 1:
        return next(iter(subsets.values()))
    if _DEFAULT in subsets:
        return subsets[_DEFAULT]
    raise UserError(
        f"{source.path} has the subsets {some(sorted(subsets), 30)}. Name one with data.subset, or --subset."
    )


def _from_names(source: DataSource, files: list[DataPath]) -> dict[str, Splits]:
    """The files by subset and split, as their paths show them.

    Those are SPLIT/state.json, SUBSET/SPLIT-00000-of-00002.parquet, SUBSET/SPLIT/0.parquet and their shorter forms.
    """
    subsets: dict[str, Splits] = defaultdict(lambda: defaultdict(list))
    saved = {folder: _saved_files(source, folder) for folder in {path.parent for path in files}}
    for path in files:
        folders = [name for name in path.relative_to(source.path).parts[:-1] if name != "data"]
        listed = saved[path.parent]
        if listed is not None and path.name not in listed:  # `datasets` caches the results of `map` beside the data
            continue
        if folders and (listed is not None or _SPLIT_WORD.search(folders[-1])):
            split = folders.pop()
        elif listed is not None:
            split = UNNAMED
        else:
            split = _split_in_name(path)
        subsets["/".join(folders) or _DEFAULT][split].append(path)
    for splits in subsets.values():
        if len(splits) == 1:
            continue
        for path in splits.pop(UNNAMED, []):  # beside named ones, it cannot be taken for training data
            splits[path.stem.rstrip("0123456789_-.") or path.stem].append(path)
    return subsets


def _split_in_name(path: DataPath) -> str:
    numbered = _NUMBERED.match(path.name)
    if numbered and numbered[1] != "data":
        return numbered[1]
    word = _SPLIT_WORD.search(path.stem)
    if word:
        return word[1]
    return UNNAMED


def _saved_files(source: DataSource, folder: DataPath) -> set[str] | None:
    """The names of the files that `save_to_disk` wrote, if it wrote this folder."""
    path = source.watch(folder / "state.json")
    if not path.is_file():
        return None
    state = Record(text_files.json_document(path), path, 1)
    names = {each.required("filename") for each in state.records("_data_files")}
    missing = sorted(name for name in names if not (folder / name).is_file())
    if missing:
        raise UserError(f"{folder} lacks {some(missing)}, which its state.json lists.")
    return names


def _from_card(source: DataSource, files: list[DataPath]) -> dict[str, Splits]:
    """The files by subset and split, as README.md gives them. Those of which no file was downloaded are left out."""
    subsets: dict[str, Splits] = defaultdict(lambda: defaultdict(list))
    for config in _card_configs(source.watch(source.path / "README.md")):
        folder = source.path / (config.label("data_dir") or "")
        name = config.label("config_name") or _DEFAULT
        for split, pattern in _patterns(config):
            whole = str(folder / pattern).replace("**/", "*")
            for path in files:
                if fnmatchcase(str(path), whole):
                    subsets[name][split].append(path)
        if config.flag("default") and name in subsets:
            subsets[_DEFAULT] = subsets[name]
    return subsets


def _card_configs(card: DataPath) -> list[Record]:
    if not card.is_file():
        return []
    with text_files.open_text(card) as file:
        found = _FRONT_MATTER.match(file.read(_MOST_CARD_CHARACTERS))
    if not found:
        return []
    try:
        top = Record(yaml.safe_load(found[1]) or {}, card, 1)
    except (yaml.YAMLError, RecursionError, AttributeError) as error:
        raise UserError(f"{card} starts with YAML that cannot be read. Mend it, or name a folder within.") from error
    return top.records("configs")


def _patterns(config: Record) -> Iterator[tuple[str, str]]:
    """Each split's name with a pattern of its files."""
    for entry in _as_list(config.values.get("data_files") or []):
        if not isinstance(entry, dict):
            entry = {"path": entry}
        named = config.nested(entry)
        for path in _as_list(named.values.get("path")):
            yield named.label("split") or UNNAMED, config.nested({"path": path}).required("path")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]


def _require_complete(files: list[DataPath]) -> None:
    """Refuses numbered files of which some are missing, as after a download that stopped."""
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


DATASETS = Format(recognises, read)
