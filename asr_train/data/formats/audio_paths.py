"""Finds the audio that a manifest's rows name, on a disk or in a store."""

import os
from collections.abc import Callable
from pathlib import Path

from asr_train.core.utterance import AudioRef
from asr_train.data.formats.text_files import Record
from asr_train.storage import stores
from asr_train.storage.paths import DataPath, RemotePath
from asr_train.storage.store_view import StoreView

_LONGEST_PATH = 4096
ROOT_SETTING = "data.audio_root=FOLDER in training, or --audio-root in the other commands"
_MOST_MISSES = 20


class AudioPaths:
    """Turns the paths that one manifest writes into absolute ones or URLs."""

    def __init__(
        self,
        folder: DataPath,
        root: DataPath | None,
        view: StoreView,
        allow_remote: bool,
        note_working_directory: Callable[[], None],
    ) -> None:
        """`folder` is the manifest's. `note_working_directory` is called if a result depends on that directory."""
        self._view = view
        self._allow_remote = allow_remote
        self._has_root = root is not None
        self._last_written: str | None = None
        self._last_path = ""
        base = root or folder
        self._search: _StoreSearch | _RootSearch | _NearbySearch
        if isinstance(base, RemotePath):
            self._search = _StoreSearch(base, self._has_root)
        elif root:
            self._search = _RootSearch(str(root))
        else:
            self._search = _NearbySearch(Path(str(folder)), note_working_directory)

    def locate(self, record: Record, written: str) -> str:
        """An absolute path or a URL. If the file is not found, the likeliest, which is then reported as missing."""
        if len(written) > _LONGEST_PATH:
            raise record.error(f"the audio has {len(written):,} characters, too many for a path. Save it as a file")
        if stores.is_url(written):
            if not self._has_root:
                self._require_permission(record, written)
                return written
            written = stores.unescaped(stores.without_secrets(written)).partition("://")[2]
        if "\\" in written and not os.path.lexists(written):
            written = written.replace("\\", "/")
        if written.startswith("/") and not self._has_root:
            return written
        if written != self._last_written:  # the segments of a recording follow each other
            self._last_path = self._search.locate(record, written)
            self._last_written = written
        return self._last_path

    def reachable(self, audio: AudioRef) -> AudioRef:
        """Marks a URL as one that may be read. A row can only give one through `locate`, which asks for permission."""
        if stores.is_url(audio.path) and not audio.command:
            return audio._replace(remote=self._view.version)
        return audio

    def is_surely_missing(self, audio: AudioRef) -> bool:
        """Whether there is no such file. A store is not asked, as that is slow."""
        return not self.reachable(audio).remote and not os.path.lexists(audio.path)

    def _require_permission(self, record: Record, url: str) -> None:
        if not self._allow_remote:
            raise record.error(
                f"{stores.without_secrets(url)} is a URL. If you trust this file, let it reach the network with "
                "data.allow_remote=true in training, or --allow-remote in the other commands"
            )
        _require_readable(record, url)


class _NearbySearch:
    """Tries a relative path from the manifest's folder, the working directory and the folders above the manifest."""

    def __init__(self, folder: Path, note_working_directory: Callable[[], None]) -> None:
        self._folder = folder
        self._note_working_directory = note_working_directory
        self._base: str | None = None  # from which the last file was found

    def locate(self, record: Record, written: str) -> str:
        if self._base:
            likeliest = f"{self._base}/{written}"
            if os.path.lexists(likeliest):
                return likeliest
        if written.startswith("~/"):
            return str(Path(written).expanduser())
        here = self._folder / written
        working = Path.cwd() / written
        if os.path.exists(here) and os.path.exists(working) and not here.samefile(working):  # noqa: PTH110
            raise record.error(f"'{written}' could be {here} or {working}. Choose with {ROOT_SETTING}")
        for base in [self._folder, Path.cwd(), *self._folder.parents]:
            if os.path.lexists(base / written):
                self._base = str(base)
                if base != self._folder:
                    self._note_working_directory()
                return f"{base}/{written}"
        self._note_working_directory()
        return f"{self._base or self._folder}/{written}"


class _RootSearch:
    """Puts the audio root in place of the shortest leading part of a path that then leads to a file."""

    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)  # noqa: PTH100
        self._replaced: str | None = None  # the leading part of the last path that was found
        self._trusted = ""  # paths that start so have moved as that one did, even if their files are missing

    def locate(self, record: Record, written: str) -> str:
        if self._replaced is not None and written.startswith(self._replaced):
            likeliest = f"{self._root}/{written.removeprefix(self._replaced).lstrip('/')}"
            # A file that is missing must not be taken for one of the same name in another folder.
            if written.startswith(self._trusted) or os.path.lexists(likeliest):
                return likeliest
        for start in _leading_parts(written):
            path = f"{self._root}/{written.removeprefix(start)}"
            if os.path.lexists(path):
                self._replaced = start
                self._trusted = start or written.rpartition("/")[0]
                return path
        return f"{self._root}/{written.lstrip('/')}"


class _StoreSearch:
    """Looks for the first rows' files in a store, and takes the others to lie alike, since asking is slow."""

    def __init__(self, folder: RemotePath, is_audio_root: bool) -> None:
        """`folder` is the audio root, or else the manifest's."""
        self._folder = folder
        self._is_audio_root = is_audio_root
        self._misses = 0
        self._known: list[tuple[str, RemotePath]] = []  # the start of a written path, and the folder that it stands for

    def locate(self, record: Record, written: str) -> str:
        if stores.has_query(written):
            _require_readable(record, f"{self._folder}/{written}")
        for start, folder in self._known:
            if written.startswith(start):
                return str(folder / written.removeprefix(start))
        for start, folder in self._guesses(written):
            path = folder / written.removeprefix(start)
            if path.is_file():
                self._known.append((start, folder))
                return str(path)
        self._misses += 1
        if self._misses >= _MOST_MISSES and not self._known:
            raise record.error(f"there is no file at {self._folder / written}, nor any of the rows before it")
        return str(self._folder / written)

    def _guesses(self, written: str) -> list[tuple[str, RemotePath]]:
        if self._is_audio_root:
            return [(start, self._folder) for start in _leading_parts(written)]
        return [("", folder) for folder in [self._folder, *self._folder.parents]]


def _leading_parts(written: str) -> list[str]:
    """What may be cut off a path so that a relative one is left, shortest first: for a/b/c, "", "a/" and "a/b/"."""
    starts = []
    start = ""
    for name in written.split("/"):
        if name:
            starts.append(start)
        start += f"{name}/"
    return starts


def _require_readable(record: Record, url: str) -> None:
    why = stores.refusal(url)
    if why:
        raise record.error(why)
