"""What the README.md of a Hugging Face data set says of its files and their rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import yaml
from fsspec.utils import glob_translate

from asr_train.core.errors import UserError, some
from asr_train.data.formats import text_files
from asr_train.data.formats.source import DataSource
from asr_train.data.formats.splits import UNNAMED
from asr_train.data.formats.text_files import Record
from asr_train.storage.paths import DataPath

DEFAULT = "default"
_FRONT_MATTER = re.compile(r"\s*+---[ \t]*\n(.*?)\n---", re.DOTALL)
_MOST_CHARACTERS = 1 << 22
_MOST_WILDCARDS = 8  # in one pattern, whose matching may try every place for each

Splits = dict[str, list[DataPath]]


class Card:
    def __init__(self, source: DataSource) -> None:
        self.folder = source.path
        self.top = _front_matter(source.watch(source.path / "README.md"))
        self._unmatched: dict[tuple[str, str], list[str]] = defaultdict(list)  # patterns, by subset and split
        self._subsets: dict[str, Splits] = defaultdict(lambda: defaultdict(list))

    def subsets(self, files: Iterable[DataPath]) -> dict[str, Splits]:
        """The files by subset and split. Those of which no file was downloaded are left out."""
        configs = self.top.records("configs")
        if not configs:
            return {}
        by_name = {path.relative_to(self.folder).as_posix(): path for path in files}
        for config in configs:
            name = config.label("config_name") or DEFAULT
            for split, pattern in _patterns(config):
                matches = re.compile(glob_translate(pattern)).fullmatch
                found = [path for written, path in by_name.items() if matches(written)]
                if found:
                    self._subsets[name][split] += found
                elif re.search(r"\.(parquet|arrow|csv|tsv|jsonl|tar)$|-\*$", pattern):  # others may name the audio
                    self._unmatched[name, split].append(pattern)
        return dict(self._subsets)

    def default_subset(self) -> str:
        chosen = [each for each in self.top.records("configs") if each.flag("default")]
        return next((each.label("config_name") for each in chosen), None) or DEFAULT

    def require_whole(self, files: list[DataPath], rows: int) -> None:
        """Refuses a split that lacks some of the files or rows that the card gives it."""
        for name, splits in self._subsets.items():
            for split in (split for split, own in splits.items() if own is files):
                missing = self._unmatched[name, split]
                if missing:
                    raise UserError(f"{self.folder} has no file for {some(missing)}, which its card lists. Fetch it.")
                stated = self._stated_rows(name, split or "train")
                if rows < stated:
                    raise UserError(
                        f"'{split}' of {self.folder} has {rows:,} of the {stated:,} rows that its card states. Fetch "
                        "the rest, or give the path of the files to read."
                    )

    def _stated_rows(self, subset: str, split: str) -> int:
        for info in map(self.top.nested, _as_list(self.top.values.get("dataset_info") or [])):
            for each in info.records("splits"):
                if (info.label("config_name") or DEFAULT, each.label("name")) == (subset, split):
                    return each.whole("num_examples") or 0
        return 0


def _front_matter(card: DataPath) -> Record:
    found = None
    if card.is_file():
        with text_files.open_text(card) as file:
            found = _FRONT_MATTER.match(text_files.read_text(card, file.read, _MOST_CHARACTERS, 1))
    try:
        return Record((found and yaml.safe_load(found[1])) or {}, card, 1)
    except (yaml.YAMLError, RecursionError, AttributeError, ValueError) as error:
        raise UserError(f"{card} starts with YAML that cannot be read. Mend it, or name a folder within.") from error


def _patterns(config: Record) -> Iterator[tuple[str, str]]:
    """Each split's name with a pattern of its files."""
    folder = (config.label("data_dir") or "").strip("/")
    for entry in _as_list(config.values.get("data_files") or []):
        if not isinstance(entry, dict):
            entry = {"path": entry}
        named = config.nested(entry)
        for path in _as_list(named.values.get("path")):
            pattern = f"{folder}/{config.nested({'path': path}).required('path')}".lstrip("/").removeprefix("./")
            if pattern.count("*") > _MOST_WILDCARDS or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
                raise config.error(f"'{pattern[:80]}' has over {_MOST_WILDCARDS} stars, or ** within a name")
            yield named.label("split") or UNNAMED, pattern


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value]
