"""A Hugging Face data set in a folder: from `save_to_disk`, an audio folder, or files as the Hub keeps them."""

import re
from collections import defaultdict
from collections.abc import Iterator

from asr_train.core.errors import UserError, some, suggest
from asr_train.core.utterance import Utterance
from asr_train.data.formats import arrow_tables, layouts, tar_shards, text_files, unread
from asr_train.data.formats.dataset_card import DEFAULT, Card, Splits
from asr_train.data.formats.roles import Layout
from asr_train.data.formats.rows import first_names, read_rows
from asr_train.data.formats.source import DataSource, Format, has_audio_suffix
from asr_train.data.formats.splits import SPLIT_WORD, UNNAMED, chosen_split, require_no_gap
from asr_train.data.formats.text_files import Record
from asr_train.storage.paths import DataPath

_SUFFIXES = (".parquet", ".arrow")
_SUFFIXES_IN_A_CARD = (*_SUFFIXES, ".csv", ".tsv", ".jsonl", ".tar")
_METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_METADATA = Layout({"id": ("id",), "audio": ("file_name", "audio_file_name")}, has_split_folders=True)
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-(\d{5})")


def _is_audio_folder(source: DataSource) -> bool:
    """Whether this is a folder of audio with metadata that has `file_name`, or that metadata."""
    if source.path.is_dir():
        return bool(_metadata_in(source.path))
    return not set(first_names(source)).isdisjoint(_METADATA.names["audio"])


def _read_audio_folder(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        found = _metadata_in(source.path)
        if not found:
            return _read_data_set(source)
        if len(found) > 1:
            raise UserError(f"{source.path} has {len(found)} metadata files. Name the one to read.")
        source = source.at(found[0])
    if arrow_tables.is_table(source.path):
        return arrow_tables.read(source, _METADATA)
    return read_rows(source, _METADATA)


def _metadata_in(folder: DataPath) -> list[DataPath]:
    return list(filter(_is_metadata, folder.iterdir()))


def _is_metadata(path: DataPath) -> bool:
    return path.name.lower() in _METADATA_NAMES


def _is_data_set(source: DataSource) -> bool:
    """Whether a table comes before any audio in the tree, or beside the first. Loose audio may be millions of files."""
    if not source.path.is_dir():
        return False
    for path in source.files():
        suffix = path.suffix.lower()
        if suffix in _SUFFIXES:
            return True
        if source.options.transcripts_beside and (_is_metadata(path) or has_audio_suffix(path)):
            tables = [source.at(each) for each in _metadata_in(path.parent)]
            if any(arrow_tables.is_table(each.path) or _is_audio_folder(each) for each in tables):
                return True
        if has_audio_suffix(path):
            break
    return source.options.transcripts_beside and bool(Card(source).subsets(_files(source, _SUFFIXES_IN_A_CARD)))


def _files(source: DataSource, suffixes: tuple[str, ...]) -> Iterator[DataPath]:
    return (path for path in source.files() if path.suffix.lower() in suffixes or _is_metadata(path))


def _read_data_set(source: DataSource) -> Iterator[Utterance]:
    card = Card(source)
    subsets = card.subsets(_files(source, _SUFFIXES_IN_A_CARD))
    subsets = subsets or _from_names(source, _metadata_or_all(list(_files(source, _SUFFIXES))))
    if not subsets:
        raise UserError(f"{source.path} holds no metadata, and no Parquet or Arrow files.")
    chosen = chosen_split(source, _chosen_subset(source, subsets, card.default_subset()))
    _require_complete(chosen)
    count = 0
    for path in _metadata_or_all(chosen):
        for utterance in _read_file(source.at(path)):
            count += 1
            yield utterance
    card.require_whole(chosen, count)


def _metadata_or_all(files: list[DataPath]) -> list[DataPath]:
    return list(filter(_is_metadata, files)) or files


def _read_file(source: DataSource) -> Iterator[Utterance]:
    path = source.path
    if _is_metadata(path):
        return _read_audio_folder(source)
    if arrow_tables.is_table(path):
        return arrow_tables.read(source)
    refusal = unread.refusal(path)
    if refusal or path.suffix.lower() in _SUFFIXES:
        raise refusal or UserError(f"{path} is neither Parquet nor Arrow. Fetch it again.")
    if tar_shards.TAR.recognises(source):
        return tar_shards.TAR.read(source)
    return layouts.COLUMNS.read(source)


def _chosen_subset(source: DataSource, subsets: dict[str, Splits], default: str) -> Splits:
    source.dependencies.used_options.add("subset")
    named = source.options.subset
    if named:
        if named not in subsets:
            raise UserError(f"{source.path} has no subset '{named}'. {suggest(named, subsets)}")
        return subsets[named]
    if len(subsets) == 1:
        return next(iter(subsets.values()))
    if default in subsets:
        return subsets[default]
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
        depth = max((place for place, name in enumerate(folders) if SPLIT_WORD.search(name)), default=None)
        if folders and listed is not None:
            split = folders.pop()
        elif depth is not None:
            split = folders[depth]
            del folders[depth:]
        elif listed is not None:
            split = UNNAMED
        elif _is_metadata(path):
            split = UNNAMED
            folders = []
        else:
            split = _split_in_name(path)
        subsets["/".join(folders) or DEFAULT][split].append(path)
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
    word = SPLIT_WORD.search(path.stem)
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


def _require_complete(files: list[DataPath]) -> None:
    """Refuses numbered files of which some are missing, as after a download that stopped."""
    require_no_gap([path for path in files if path.stem.isdecimal() and path.parent == files[0].parent])
    groups = defaultdict(list)
    for path in files:
        numbered = _NUMBERED.match(path.name)
        if numbered:
            groups[path.parent, numbered[1], int(numbered[2])].append(path)
    for (folder, split, total), present in groups.items():
        if len(present) < total:
            raise UserError(
                f"{folder} has {len(present)} of the {total} files of '{split}'. Fetch the others, or name those to "
                f"read, as in {split}-{{00000..{len(present) - 1:05d}}}-of-{total:05d}{present[0].suffix}."
            )


AUDIO_FOLDER = Format(_is_audio_folder, _read_audio_folder)
DATASETS = Format(_is_data_set, _read_data_set)
