"""Keeps indexes outside the corpus, which may be read-only, and rebuilds one when its files change."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.files import locked, new_folder, write_json
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import Utterance
from asr_train.data.index import META, Index, file_stamp
from asr_train.data.indexing import build_index
from asr_train.data.manifests import read_utterances
from asr_train.data.manifests.source import ReadOptions, Trail

logger = logging.getLogger(__name__)

INDEX_VERSION = 3
MOST_FILES_CHECKED = 10_000


def cache_folder(setting: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "asr_train")
    folder = Path(setting or os.environ.get("ASR_TRAIN_CACHE") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from error
    return folder


def open_index(path: str, options: ReadOptions, cache: Path, rebuild: bool = False) -> Index:
    """The first process to ask builds it. The others wait on a file lock, which has no timeout to run into."""
    root = options.audio_root and str(Path(options.audio_root).absolute())
    key = derive_seed(INDEX_VERSION, Utterance._fields, Path(path).absolute(), replace(options, audio_root=root))
    folder = cache / f"index-{key:016x}"
    try:
        with locked(folder.with_suffix(".lock")):
            if not rebuild and (index := _current(folder)):
                return index
            logger.debug("Indexing %s", path)
            with new_folder(folder) as partial:
                trail = Trail()
                meta = build_index(read_utterances(path, options, trail), partial, path)
                meta["files"] = {file: file_stamp(file) for file in sorted(trail.files)}
                meta["working_directory"] = str(Path.cwd()) if trail.used_working_directory else None
                write_json(partial / META, meta)
            return Index(folder)
    except OSError as error:
        raise _cannot_write(cache, error) from error


def invalidate(index: Index) -> None:
    (index.folder / META).unlink(missing_ok=True)


def _current(folder: Path) -> Index | None:
    """Checks every manifest and, in a large corpus, an even sample of the audio files."""
    try:
        index = Index(folder)
    except (UserError, OSError, ValueError):
        return None
    if index.meta["working_directory"] not in (None, str(Path.cwd())):
        return None
    if any(file_stamp(file) != stamp for file, stamp in index.meta["files"].items()):
        return None
    sample = range(0, len(index), 1 + len(index) // MOST_FILES_CHECKED)
    unusable = np.flatnonzero(index.samples == 0)[:MOST_FILES_CHECKED].tolist()
    stamps = index.columns["stamp"]
    return None if any(file_stamp(index[row].audio.path) != stamps[row] for row in (*sample, *unusable)) else index


def _cannot_write(cache: Path, error: OSError) -> UserError:
    return UserError(f"Cannot build an index in {cache}: {error}. ASR_TRAIN_CACHE or data.cache_dir moves the cache.")
