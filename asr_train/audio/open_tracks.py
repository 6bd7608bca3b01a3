"""Keeps the last few tracks open where they stopped, if they cannot seek.

A long recording is read in many segments, one after another. Each would otherwise be decoded from the file's start.
"""

import io
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from asr_train.audio.tracks import Track, as_bad_track
from asr_train.core.utterance import AudioRef

_MOST_TRACKS = 16  # a batch of windows reads several recordings in turn

_Key = tuple[AudioRef, Hashable]  # a recording and its version


class _Shelf:
    """The open tracks of one process, the most recently used last. One that a thread is reading is off the shelf."""

    def __init__(self) -> None:
        self._tracks: dict[_Key, Track] = {}
        self._lock = threading.Lock()

    def take(self, key: _Key) -> Track | None:
        with self._lock:
            return self._tracks.pop(key, None)

    def put(self, key: _Key, track: Track) -> None:
        with self._lock:
            dropped = self._tracks.pop(key, None)
            self._tracks[key] = track
            if len(self._tracks) > _MOST_TRACKS:
                dropped = self._tracks.pop(next(iter(self._tracks)))
        if dropped:
            dropped.close()

    def close(self, path: str) -> None:
        with self._lock:
            dropped = [self._tracks.pop(key) for key in list(self._tracks) if key[0].path == path]
        for track in dropped:
            track.close()


_SHELVES: dict[int, _Shelf] = {}  # by process, since a forked one shares its parent's positions in files


@contextmanager
def open_track(file: BinaryIO, ref: AudioRef) -> Iterator[Track]:
    """Yields the file's track, from which `ref` can be read. Any fault in opening or decoding raises `BadTrack`."""
    shelf = _SHELVES.setdefault(os.getpid(), _Shelf())
    key = (ref.whole(), _version(file, ref))
    track = shelf.take(key)
    if track and not track.still_holds(ref.start):
        track.close()
        track = None
    with as_bad_track():
        track = track or Track(_own_copy(file))
        try:
            yield track
        except BaseException:
            track.close()
            raise
    if track.is_worth_keeping:
        shelf.put(key, track)
        is_plain_file = not (ref.remote or isinstance(file, io.BytesIO))
        if is_plain_file and not os.fstat(file.fileno()).st_nlink:  # it was removed while it was read
            shelf.close(ref.path)
    else:
        track.close()


def close_tracks(path: str) -> None:
    """Lets go of a file that has been removed, whose bytes would otherwise stay."""
    _SHELVES.setdefault(os.getpid(), _Shelf()).close(path)


def _version(file: BinaryIO, ref: AudioRef) -> Hashable:
    """What changes when the recording is replaced."""
    if isinstance(file, io.BytesIO):
        return hash(file.getvalue())
    status = os.fstat(file.fileno())
    if ref.remote:  # the block cache sets the times of its files
        return status.st_size
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _own_copy(file: BinaryIO) -> BinaryIO:
    """The same bytes, which stay open when `file` is closed."""
    if isinstance(file, io.BytesIO):
        return io.BytesIO(file.getvalue())
    return os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
