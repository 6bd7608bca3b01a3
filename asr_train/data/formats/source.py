"""What every reader works with: its options, the file or folder that it reads, and the form of a format."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from asr_train.audio.reading import AUDIO_SUFFIXES
from asr_train.core.errors import UserError, counted, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import delimited, text_files
from asr_train.data.formats.audio_paths import AudioPaths
from asr_train.data.formats.text_files import Record
from asr_train.storage import paths
from asr_train.storage.paths import DataPath
from asr_train.storage.store_view import StoreView

_LISTS_OF_ROWS = ("data", "audios", "utterances", "items", "records", "rows", "samples", "examples")
_WRAPPED = re.compile(rf'"(?:{"|".join(_LISTS_OF_ROWS)})"\s*:\s*\[\s*\{{', re.IGNORECASE)
_AUDIO_KEY = re.compile(r'"(?:audio|audio_filepath|wav|source|file_name)"\s*:', re.IGNORECASE)
_KEYED_BY_ID = re.compile(r'\{\s*"(?!audio")(?:[^"\\]|\\.)*"\s*:\s*\{')
_NEXT_LINE_IS_AN_OBJECT = re.compile(r"\}\s*\n\s*\{")
_JSON_LIST = re.compile(r"\[\s*[\[\]{]")

Use = Literal["train", "valid", "test"]
Durations = Literal["auto", "stated", "measured"]  # `auto` takes stated ones for remote audio


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    audio_root: str | None = None
    channel: int | None = None
    allow_commands: bool = False
    text_only: bool = False
    transcripts_beside: bool = True  # false reads a folder of recordings as audio alone
    columns: Mapping[str, str] | None = None  # by role, such as text
    subset: str | None = None
    split: str | None = None
    use: Use | None = None  # chooses the split if none is named
    allow_remote: bool = False
    durations: Durations = "measured"


@dataclass
class ReadDependencies:
    """What a reading depended on, so that a cached index can tell when it is out of date."""

    files: dict[str, int] = field(default_factory=dict)  # each with its stamp from before it was read
    used_working_directory: bool = False
    chose_by_use: bool = False
    only_split: str = ""  # its name, if it was taken for want of another
    stems: set[str] = field(default_factory=set)
    notes: list[tuple[int, str]] = field(default_factory=list)  # logged at that level whenever the data are opened
    used_options: set[str] = field(default_factory=set)  # of those that only some formats have
    view: StoreView = field(default_factory=StoreView)

    def watch(self, path: str) -> None:
        if path not in self.files:
            self.files[path] = self.view.stamp(path)

    def note_working_directory(self) -> None:
        self.used_working_directory = True


class DataSource:
    """A manifest, shard or folder as its reader sees it: what it looks like, and where its audio is."""

    def __init__(self, path: DataPath, options: ReadOptions, dependencies: ReadDependencies) -> None:
        self.path = path
        self.options = options
        self.dependencies = dependencies
        self.folder = path if path.is_dir() else path.parent
        self.root: DataPath | None = None
        if options.audio_root:
            self.root = self.path_of(options.audio_root).absolute()
        self.audio_paths = AudioPaths(
            self.folder, self.root, dependencies.view, options.allow_remote, dependencies.note_working_directory
        )
        self.watch(path)

    def watch(self, path: DataPath) -> DataPath:
        """Notes that the index is out of date once this file or folder changes, and returns it."""
        self.dependencies.watch(str(path))
        return path

    def path_of(self, located: str) -> DataPath:
        return paths.as_path(located, self.dependencies.view)

    def at(self, path: DataPath) -> "DataSource":
        """Another file of the same data."""
        return DataSource(path, self.options, self.dependencies)

    def note(self, message: str, level: int = logging.WARNING) -> None:
        """Keeps a message that is logged whenever these data are opened."""
        if (level, message) not in self.dependencies.notes:
            self.dependencies.notes.append((level, message))

    def passed_over(self, files: Iterable[DataPath], why: str) -> None:
        names = [str(path.relative_to(self.folder)) for path in files]
        if names:
            self.note(f"{self.path}: passed over {counted(len(names), 'file')} as {why}: {some(names, 10)}")

    def files(self) -> Iterator[DataPath]:
        """The file itself, or every file below the folder that is not hidden."""
        if self.path.is_dir():
            return paths.walk(self.path, self.dependencies.watch)
        return iter([self.path])

    @cached_property
    def head(self) -> str:
        """The start of a text file; empty for a folder."""
        if self.path.is_dir():
            return ""
        with text_files.open_text(self.path) as file:
            return text_files.read_text(self.path, file.read, 1 << 16, 1).lstrip()

    @cached_property
    def is_json_document(self) -> bool:
        """Whether the file is one list, or one object that holds the rows, rather than an object on each line."""
        if self.is_wrapped or _KEYED_BY_ID.match(self.head):
            return not _NEXT_LINE_IS_AN_OBJECT.search(self.head)
        return bool(_JSON_LIST.match(self.head))

    @cached_property
    def is_wrapped(self) -> bool:
        """Whether the rows are a list within an object, as in {"version": 1, "data": [...]}."""
        if not self.head.startswith("{"):
            return False
        found = _WRAPPED.search(self.head)
        if not found:
            return False
        before = self.head[: found.start()]
        return before.count("{") - before.count("}") == 1 and not _AUDIO_KEY.search(before)

    def json_records(self) -> Iterator[Record]:
        if not self.is_json_document:
            return text_files.json_lines(self.path)
        document = text_files.json_document(self.path)
        if self.is_wrapped:
            document = self._unwrapped(document)
        if isinstance(document, list):
            return (Record(entry, self.path, f"entry {number}") for number, entry in enumerate(document, 1))
        return (self._record_with_id(key, entry) for key, entry in document.items())

    def _unwrapped(self, document: Any) -> list[Any]:
        outer = Record(document, self.path, 1).values
        lists: list[list[Any]] = [outer[key] for key in _LISTS_OF_ROWS if isinstance(outer.get(key), list)]
        if len(lists) > 1:
            raise UserError(f"{self.path} has {len(lists)} lists that could be its rows. Give each its own file.")
        if lists and outer.keys().isdisjoint(("audio", "audio_filepath", "wav")):
            return lists[0]
        return [document]

    def _record_with_id(self, key: str, entry: Any) -> Record:
        if isinstance(entry, dict):
            entry = entry | {"id": key}
        return Record(entry, self.path, f"entry '{key}'")

    @cached_property
    def first_record(self) -> Record | None:
        """The first row of JSON, or None if the file is not JSON."""
        if self.head.startswith("{") or self.is_json_document:
            return next(self.json_records(), None)
        return None

    @cached_property
    def json_keys(self) -> frozenset[str]:
        if self.first_record is None:
            return frozenset()
        return frozenset(self.first_record.values)

    @cached_property
    def possible_headers(self) -> list[delimited.Header]:
        if not self.head or self.json_keys:
            return []
        return list(delimited.possible_headers(self.path))

    def has_columns(self, *names: str) -> bool:
        """Whether the file is a table whose header has these columns."""
        return delimited.find_header(self.possible_headers, names) is not None

    def audio(self, record: Record, written: str) -> AudioRef:
        """The audio that a row names by a path, a URL or a shell command."""
        if self.options.text_only:
            return AudioRef("")
        if written.endswith("|"):
            if not self.options.allow_commands:
                raise record.error(
                    "the audio is a shell command. If you trust this file, allow commands with "
                    "data.allow_commands=true in training, or --allow-commands in the other commands"
                )
            self.dependencies.note_working_directory()
            return AudioRef(written[:-1].strip(), command=True)
        return AudioRef(self.audio_paths.locate(record, written))

    def name_for(self, written: str, start: float | None = None) -> str:
        """An ID for formats that have none: the file's stem, or its path where another file took that stem."""
        suffix = f"-{start:.3f}" if start else ""
        return self.unique(stem_of(written) + suffix, otherwise=written + suffix)

    def unique(self, name: str, otherwise: str) -> str:
        if name in self.dependencies.stems:
            return otherwise
        self.dependencies.stems.add(name)
        return name


@dataclass(frozen=True)
class Format:
    """How the data of one format are recognised and read."""

    recognises: Callable[[DataSource], bool]
    read: Callable[[DataSource], Iterator[Utterance]]


def has_audio_suffix(path: DataPath) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def stem_of(written: str) -> str:
    """The stem of a path that may have been written on Windows."""
    name = written.replace("\\", "/").rstrip("/").rpartition("/")[2]  # pathlib would take a tenth of indexing
    stem, _, suffix = name.rpartition(".")
    if stem and suffix:
        return stem
    return name


def segment_length(record: Record, start: float | None, end: float | None) -> float | None:
    if end is None:
        return None
    start = start or 0
    if end < start:
        raise record.error(f"the segment ends at {end:g}, before its start at {start:g}")
    return end - start


def require_plausible_changes(audio: AudioRef, record: Record) -> None:
    if not (0.1 <= audio.speed <= 10 and 0 < audio.gain <= 1000):
        raise record.error("the speed must be from 0.1 to 10, and the volume's factor above 0 and at most 1000")
