"""Keeps indexes outside the corpus, which may be read-only, and rebuilds one when its files change."""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadDependencies, ReadOptions
from asr_train.data.formats.splits import warn_of_misuse
from asr_train.data.index.building import any_is_usable, build_index
from asr_train.data.index.stamps import has_audio_changed
from asr_train.data.index.table import META, Index, is_in_use
from asr_train.data.naming import distinct_names
from asr_train.storage import block_cache
from asr_train.storage.files import MOVING_THE_CACHE, file_stamp, locked
from asr_train.storage.paths import as_path
from asr_train.storage.retries import Outage
from asr_train.storage.store_view import StoreView
from asr_train.storage.writing import WriteError, new_folder, replace_text, write_json

logger = logging.getLogger(__name__)

INDEX_VERSION = 12
_MOST_FETCHED_AGAIN = 100  # unusable clips, at each start
_CURRENT = "current"
_VERSION_PREFIX = "version-"


def open_index(path: str, options: ReadOptions, cache: Path, rebuild: bool = False) -> Index:
    """Opens a corpus's index, after building it if there is no current one.

    The first process to ask builds it. The others wait on a file lock, which has no timeout to run into.
    An index is never changed. A new one gets a folder of its own, and the old one stays for as long as a job uses it.
    """
    try:
        index = _current_or_new(path, options, cache, rebuild)
    except (OSError, WriteError) as error:
        raise UserError(f"Cannot build an index in {cache}: {error.__cause__ or error}. {MOVING_THE_CACHE}") from error
    for level, note in index.meta["notes"]:
        logger.log(level, "%s", note)
    for doubt in index.meta["doubts"]:
        logger.warning("%s: %s", path, doubt)
    warn_of_misuse(path, index.meta["only_split"], options.use)
    if index.uses_block_cache:
        block_cache.folder()  # so that this process empties it, though only its workers may use it
    return index


def _current_or_new(path: str, options: ReadOptions, cache: Path, rebuild: bool) -> Index:
    view = StoreView()
    home = cache / f"index-{_key(path, options, view):016x}"
    # Training and evaluation share an index, unless each takes its own split or its own lengths of the data.
    shared = home / _CURRENT
    own = home / f"{_CURRENT}-{options.use}-{options.durations}"
    home.mkdir(exist_ok=True)
    before_the_wait = {pointer: file_stamp(str(pointer)) for pointer in (shared, own)}
    with locked(home / "lock"):
        if not rebuild:
            for pointer, stamp in before_the_wait.items():
                index = _current(pointer, view, was_just_checked=file_stamp(str(pointer)) != stamp)
                if index:
                    return index
        logger.debug("Indexing %s", path)
        shared.unlink(missing_ok=True)
        own.unlink(missing_ok=True)
        _remove_unused(home)
        folder = home / f"{_VERSION_PREFIX}{uuid.uuid4().hex[:12]}"
        dependencies = ReadDependencies(view=view)
        with new_folder(folder) as staged:
            meta = build_index(read_utterances(path, options, dependencies), staged, path, view, options.durations)
            write_json(staged / META, meta | _as_meta(dependencies))
        depends_on_use = dependencies.chose_by_use or meta["is_remote"]
        replace_text(own if depends_on_use else shared, folder.name)
        return Index(folder)


def _key(path: str, options: ReadOptions, view: StoreView) -> int:
    """A hash of the data's place and of how they are read, whatever they are used for."""
    place = str(as_path(path, view).absolute())
    reading = replace(options, use=None)
    if options.audio_root:
        reading = replace(reading, audio_root=str(as_path(options.audio_root, view).absolute()))
    if options.durations != "stated":
        reading = replace(reading, durations="auto")
    return derive_seed(INDEX_VERSION, Utterance._fields, place, reading)


def _as_meta(dependencies: ReadDependencies) -> dict[str, object]:
    return {
        "files": dependencies.files,
        "notes": dependencies.notes,
        "only_split": dependencies.only_split,
        "working_directory": str(Path.cwd()) if dependencies.used_working_directory else None,
    }


@contextmanager
def index_of_files(paths: Sequence[str], channel: int | None = None) -> Iterator[Index]:
    """Yields a temporary index of audio files, each under its stem, or under more of its path if others have that."""
    clips = [AudioRef(str(Path(each).absolute()), channel=channel) for each in paths]
    utterances = map(Utterance, distinct_names(paths), clips)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, _VERSION_PREFIX)
        folder.mkdir()
        write_json(folder / META, build_index(utterances, folder, paths[0], StoreView()) | {"files": {}})
        yield Index(folder)


def invalidate(index: Index) -> None:
    """Has the next command build the index again."""
    with suppress(OSError):
        for pointer in index.home.glob(f"{_CURRENT}*"):
            pointer.unlink()


@contextmanager
def reindexing_after_an_outage(indexes: Iterable[Index]) -> Iterator[None]:
    """Invalidates the indexes after an outage. Audio can be lost without a change to its stamp."""
    try:
        yield
    except Outage:
        for index in indexes:
            invalidate(index)
        raise


def _current(pointer: Path, view: StoreView, was_just_checked: bool) -> Index | None:
    """The index that a pointer names, or None if its data have changed.

    Every manifest and every audio file that was read is checked. The check touches the pointer, so that the
    processes that have waited for it, such as the other ranks of a run, need not go over the audio again.
    """
    try:
        index = Index(pointer.with_name(pointer.read_text()))
    except (UserError, OSError, ValueError):
        return None
    if index.meta["working_directory"] not in (None, str(Path.cwd())):
        return None
    if any(view.stamp(file) != stamp for file, stamp in index.meta["files"].items()):
        return None
    if was_just_checked:
        return index
    if has_audio_changed(index.folder, view):
        return None
    unusable = np.flatnonzero(index.samples == 0).tolist()
    if index.meta["is_remote"]:
        unusable = unusable[:_MOST_FETCHED_AGAIN]
    if any_is_usable(index[row].audio for row in unusable):
        return None
    with suppress(OSError):
        os.utime(pointer)
    return index


def _remove_unused(home: Path) -> None:
    """Removes the versions that no job has open, and what killed commands left."""
    current = {pointer.read_text() for pointer in home.glob(f"{_CURRENT}*")}
    for folder in home.glob(f"*{_VERSION_PREFIX}*"):
        if folder.name not in current and not is_in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)
