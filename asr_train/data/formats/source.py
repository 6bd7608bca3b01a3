"""A manifest as its readers see it: what it looks like, and where its audio is."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, cast

from asr_train.audio.reading import AUDIO_SUFFIXES, USUAL_SUFFIXES
from asr_train.core.errors import UserError, counted, some
from asr_train.core.utterance import AudioRef
from asr_train.data.formats import text_files
from asr_train.data.formats.remote_path import as_path, as_remote
from asr_train.data.formats.remote_rows import RemoteSearch, permitted
from asr_train.data.formats.store_view import WHOLE_TREE, StoreView
from asr_train.data.formats.text_files import Record
from asr_train.storage.stores import is_url, unescaped, without_secrets

_LISTS_OF_ROWS = ("data", "audios", "utterances", "items", "records", "rows", "samples", "examples")
_WRAPPED = re.compile(rf'"(?:{"|".join(_LISTS_OF_ROWS)})"\s*:\s*\[\s*\{{', re.IGNORECASE)
_AUDIO_KEY = re.compile(r'"(?:audio|audio_filepath|wav|source|file_name)"\s*:', re.IGNORECASE)

# A run keeps the version that it began with. The second reads tasks, channels and rarer suffixes in all formats.
READER_VERSION = 2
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
    version: int = READER_VERSION
    allow_remote: bool = False
    durations: Durations = "measured"

    @property
    def audio_suffixes(self) -> frozenset[str]:
        if self.version > 1:
            return AUDIO_SUFFIXES
        return USUAL_SUFFIXES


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


class Source:
    def __init__(self, path: Path, options: ReadOptions, dependencies: ReadDependencies) -> None:
        self.path = path
        self.options = options
        self.dependencies = dependencies
        self.folder = path if path.is_dir() else path.parent
        self.root = self.path_of(options.audio_root).absolute() if options.audio_root else None
        self._base: str | None = None
        self._moved: tuple[str, str] | None = None
        in_store = as_remote(self.root or self.folder)
        self._remote_search = in_store and RemoteSearch(in_store, is_audio_root=bool(self.root))
        self.watch(path)

    def watch(self, path: Path) -> Path:
        if str(path) not in self.dependencies.files:
            self.dependencies.files[str(path)] = self.dependencies.view.stamp(str(path))
        return path

    def path_of(self, located: str) -> Path:
        return as_path(located, self.dependencies.view)

    def reachable(self, audio: AudioRef) -> AudioRef:
        """Marks a URL as one that may be read. A row can only give one through `locate`, which asks for permission."""
        if is_url(audio.path) and not audio.command:
            return audio._replace(remote=self.dependencies.view.version)
        return audio

    def at(self, path: Path) -> "Source":
        """Another file of the same data."""
        return Source(path, self.options, self.dependencies)

    def note(self, message: str, level: int = logging.WARNING) -> None:
        if (level, message) not in self.dependencies.notes:
            self.dependencies.notes.append((level, message))

    def passed_over(self, paths: Iterable[Path], why: str) -> None:
        names = [str(path.relative_to(self.folder)) for path in paths]
        if names:
            self.note(f"{self.path}: passed over {counted(len(names), 'file')} as {why}: {some(names, 10)}")

    def walk(self) -> Iterator[Path]:
        """Every file in the folder, in order of name. Hidden ones are an operating system's, not the corpus's."""
        remote = as_remote(self.folder)
        if remote:
            self.watch(self.path_of(f"{remote}{WHOLE_TREE}"))
            yield from cast(Iterator[Path], remote.tree())
            return
        seen = set()
        for parent, folders, files in os.walk(self.folder, followlinks=True):
            seen.add(self.watch(Path(parent)).resolve())
            folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
            yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")

    @cached_property
    def head(self) -> str:
        """The start of a text file; empty for a folder."""
        if self.path.is_dir():
            return ""
        with text_files.open_text(self.path) as file:
            return text_files.read_text(self.path, file.read, 1 << 16, 1).lstrip()

    @cached_property
    def is_json_document(self) -> bool:
        """One list, or one object that holds the rows, rather than a JSON object on each line."""
        if self.is_wrapped or re.match(r'\{\s*"(?!audio")(?:[^"\\]|\\.)*"\s*:\s*\{', self.head):
            return not re.search(r"\}\s*\n\s*\{", self.head)
        return bool(re.match(r"\[\s*[\[\]{]", self.head))

    @cached_property
    def is_wrapped(self) -> bool:
        """As {"version": 1, "data": [...]} is."""
        found = _WRAPPED.search(self.head) if self.head.startswith("{") else None
        before = self.head[: found.start()] if found else ""
        return before.count("{") - before.count("}") == 1 and not _AUDIO_KEY.search(before)

    def json_records(self) -> Iterator[Record]:
        if not self.is_json_document:
            return text_files.json_lines(self.path)
        document = text_files.json_document(self.path)
        if self.is_wrapped:
            outer = Record(document, self.path, 1).values
            lists = [outer[key] for key in _LISTS_OF_ROWS if isinstance(outer.get(key), list)]
            if len(lists) > 1:
                raise UserError(f"{self.path} has {len(lists)} lists that could be its rows. Give each its own file.")
            document = lists[0] if lists and outer.keys().isdisjoint(("audio", "audio_filepath", "wav")) else [document]
        if isinstance(document, list):
            return (Record(entry, self.path, f"entry {place + 1}") for place, entry in enumerate(document))
        return (
            Record({**entry, "id": key} if isinstance(entry, dict) else entry, self.path, f"entry '{key}'")
            for key, entry in document.items()
        )

    @cached_property
    def first_record(self) -> Record | None:
        """None if the file is not JSON."""
        if self.head.startswith("{") or self.is_json_document:
            return next(self.json_records(), None)
        return None

    @cached_property
    def json_keys(self) -> frozenset[str]:
        return frozenset(self.first_record.values if self.first_record else ())

    def has_columns(self, *names: str) -> bool:
        return bool(self.head) and not self.json_keys and text_files.find_header(self.path, names) is not None

    def audio(
        self, record: Record, written: str, start: float | None = None, duration: float | None = None
    ) -> AudioRef:
        if self.options.text_only:
            return AudioRef("")
        if written.endswith("|"):
            if not self.options.allow_commands:
                raise record.error(
                    "the audio is a shell command. If you trust this file, allow commands with "
                    "data.allow_commands=true in training, or --allow-commands in the other commands"
                )
            self.dependencies.used_working_directory = True
            return AudioRef(written[:-1].strip(), start or 0.0, duration, command=True)
        return AudioRef(self.locate(record, written), start or 0.0, duration)

    def locate(self, record: Record, written: str) -> str:
        """An absolute path or a URL. If the file is not found, the likeliest, which is then reported as missing."""
        if is_url(written):
            if not self.root:
                return permitted(record, written, self.options.allow_remote)
            written = unescaped(without_secrets(written)).partition("://")[2]
        if "\\" in written and not os.path.lexists(written):
            written = written.replace("\\", "/")
        if self._remote_search and (self.root or not written.startswith("/")):
            return self._remote_search.locate(record, written)
        if self.root:
            return self._under_root(os.path.abspath(self.root), written)  # noqa: PTH100
        if written.startswith("/"):
            return written
        if self._base and os.path.lexists(known := f"{self._base}/{written}"):
            return known
        if written.startswith("~/"):
            return str(Path(written).expanduser())
        here = self.folder / written
        working = Path.cwd() / written
        if here.exists() and working.exists() and not here.samefile(working):
            raise record.error(f"'{written}' could be {here} or {working}. Choose with {ROOT_SETTING}")
        for base in (self.folder, Path.cwd(), *self.folder.parents):
            if os.path.lexists(base / written):
                self._base = str(base)
                self.dependencies.used_working_directory |= base != self.folder
                return f"{base}/{written}"
        self.dependencies.used_working_directory = True
        return f"{self._base or self.folder}/{written}"

    def _under_root(self, root: str, written: str) -> str:
        """The root replaces the shortest leading part of the path that leads to a file."""
        if self._moved and written.startswith(self._moved[0]):
            known = f"{root}/{written.removeprefix(self._moved[0]).lstrip('/')}"
            # A file that is missing must not be taken for one of the same name in another folder.
            if os.path.lexists(known) or written.startswith(self._moved[1]):
                return known
        parts = written.split("/")
        for cut in range(len(parts)):
            if parts[cut] and os.path.lexists(found := "/".join([root, *parts[cut:]])):
                old = "".join(f"{part}/" for part in parts[:cut])
                self._moved = old, old or "/".join(parts[:-1])
                return found
        return f"{root}/{written.lstrip('/')}"

    def name_for(self, written: str, start: float | None = None) -> str:
        """An ID for formats that have none: the file's stem, or its path where another file took that stem."""
        suffix = f"-{start:.3f}" if start else ""
        return self.unique(PurePosixPath(written.replace("\\", "/")).stem + suffix, otherwise=written + suffix)

    def unique(self, name: str, otherwise: str) -> str:
        if name in self.dependencies.stems:
            return otherwise
        self.dependencies.stems.add(name)
        return name


ROOT_SETTING = "data.audio_root=FOLDER in training, or --audio-root in the other commands"


def segment_length(record: Record, start: float | None, end: float | None) -> float | None:
    if end is not None and end < (start or 0):
        raise record.error(f"the segment ends at {end:g}, before its start at {start:g}")
    if end is None:
        return None
    return end - (start or 0)


def checked(audio: AudioRef, record: Record) -> AudioRef:
    if not (0.1 <= audio.speed <= 10 and 0 < audio.gain <= 1000):
        raise record.error("the speed must be from 0.1 to 10, and the volume's factor above 0 and at most 1000")
    return audio


def no_such_data(path: str) -> UserError:
    if is_url(path):
        return UserError(f"This must be a local path, but {without_secrets(path)} is a URL. Download it first.")
    return UserError(f"There is no file or folder at {path}. Check the path; the working directory is {Path.cwd()}.")
