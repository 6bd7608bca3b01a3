"""What a run measured of its audio when it began. With that, it has the same plan while some of the audio is away."""

import logging
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from asr_train.audio.augment import AugmentConfig, Augmenter
from asr_train.audio.reading import Recording
from asr_train.core.errors import UserError, some
from asr_train.data.index.table import OF_THE_AUDIO, Index
from asr_train.storage.files import read_json
from asr_train.storage.writing import new_file, write_json, writing

logger = logging.getLogger(__name__)

_COLUMNS = ("id", "label", *OF_THE_AUDIO)
_NEEDED = ("id", "label", "samples", "content")  # of those; the index serves for any other that is not stored
_AUGMENTATION = "augmentation.json"
_MOST_NAMED = 20


class Measurements:
    """Compares a run's corpora and augmentation recordings with what its folder has stored of them."""

    def __init__(self, folder: Path, resuming: bool) -> None:
        """A run that has no checkpoint yet takes in audio that has become usable. A resumed one cannot."""
        self.folder = folder
        self.resuming = resuming
        self.absent: dict[str, str] = {}  # by path: the ID or name of audio that was usable then, and is not now
        self.changed: list[str] = []  # the IDs of some utterances that differ in any other way
        self.absent_share = 0.0  # the highest of any training corpus's clips or hours
        self._indexes: dict[str, Index] = {}
        self._stored: set[str] = set()  # the corpora whose stored columns still describe them
        self._recordings: dict[str, dict[str, Recording]] = {}

    def apply(self, name: str, index: Index) -> Index:
        """The index with the lengths that the run began with. `name` says which of the run's corpora it is."""
        self._indexes[name] = index
        now = index.columns
        then = self._earlier(self.folder / f"{name}.npz")
        if then is None:
            self._note_changed(index, index.samples == 0)  # the likeliest cause, if the data prove to differ
            return index
        if not np.array_equal(then["id"], now["id"]):
            self._note_changed(index, ~np.isin(now["id"], then["id"]))
            return index
        was_usable = then["samples"] > 0
        is_usable = index.samples > 0
        other_audio = was_usable & is_usable & (then["content"] != now["content"])
        differs = other_audio | (then["label"] != now["label"])
        self._note_changed(index, differs)
        if not differs.any() and then.keys() >= set(_COLUMNS):
            self._stored.add(name)
        lost = was_usable & ~is_usable
        late = is_usable & ~was_usable & self.resuming
        for row in np.flatnonzero(lost).tolist():
            self.absent[index[row].audio.path] = index[row].id
        if name.startswith("train"):
            of_clips = lost.sum() / max(was_usable.sum(), 1)
            of_hours = then["samples"][lost].sum() / max(then["samples"].sum(), 1)
            self.absent_share = max(self.absent_share, of_clips, of_hours)
        if late.any():
            logger.info("%d clips that were unusable when the run began stay out of it.", late.sum())
        to_restore = lost | late
        if self.resuming and "untranscribed" in then:  # on another machine, a doubtful sound may be judged otherwise
            to_restore |= (then["untranscribed"] != now["untranscribed"]) & ~differs
        if to_restore.any():
            index.restore(np.flatnonzero(to_restore), then)
        return index

    def augmenter(self, config: AugmentConfig) -> Augmenter:
        known = {}
        with suppress(UserError, TypeError, AttributeError):
            for key, listed in read_json(self.folder / _AUGMENTATION).items():
                known[key] = {name: Recording(*sizes) for name, sizes in listed.items()}
        augmenter = Augmenter(config, known)
        self._recordings = augmenter.listed
        self.absent |= {path: path for path, _ in augmenter.noises + augmenter.responses if not Path(path).exists()}
        return augmenter

    def warn(self, skipping: bool) -> None:
        if not self.absent:
            return
        if skipping:
            outlook = "It goes on without them (data.skip_missing=true)."
        else:
            outlook = "It waits for one that is missing or empty. Restore them, or set data.skip_missing=true."
        names = some(list(self.absent.values()), _MOST_NAMED)
        logger.warning(
            "%d audio file(s) that the run began with cannot be read now: %s. %s", len(self.absent), names, outlook
        )

    def save(self, folder: Path) -> None:
        """Stores the measurements, once it is known that the run goes on with these data."""
        with writing(folder):
            folder.mkdir(exist_ok=True)
        for name, index in self._indexes.items():
            is_stored = self.resuming and name in self._stored and self._earlier(folder / f"{name}.npz") is not None
            if not is_stored:
                columns: dict[str, Any] = {column: index.columns[column] for column in _COLUMNS}
                with new_file(folder / f"{name}.npz") as staged, staged.open("wb") as file:
                    np.savez(file, **columns)
        write_json(folder / _AUGMENTATION, self._recordings)

    def _note_changed(self, index: Index, mask: np.ndarray) -> None:
        self.changed += [index[row].id for row in np.flatnonzero(mask)[:_MOST_NAMED].tolist()]

    @staticmethod
    def _earlier(path: Path) -> dict[str, np.ndarray] | None:
        """The stored columns, or None if the file is absent or damaged. The data must then be wholly as they were."""
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
            return {column: stored[column] for column in {*_NEEDED, *stored.files}}
        return None
