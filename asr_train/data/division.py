"""The record of which rows a run trains on and which it validates on. With it, a resumed run keeps both."""

import hashlib
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asr_train.data.corpus import Corpus
from asr_train.storage.writing import new_file


class Division(NamedTuple):
    train: list[np.ndarray]  # a mask of the rows of each training corpus
    valid: list[np.ndarray]  # of each set in data.valid. Without any: of each training corpus, or none

    @classmethod
    def of(cls, train: list[Corpus], valid: list[Corpus]) -> "Division":
        return cls([corpus.chosen for corpus in train], [corpus.chosen for corpus in valid])

    @classmethod
    def load(cls, path: Path, train: list[Corpus], valid: list[Corpus]) -> "Division | None":
        """The stored division of these corpora. None if it is absent or damaged, or is of others."""
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
            division = cls(_masks(stored, "train"), _masks(stored, "valid"))
            has_no_validation = not valid and not division.valid
            if _fit(division.train, train) and (has_no_validation or _fit(division.valid, valid or train)):
                return division
        return None

    def save(self, path: Path) -> None:
        masks: dict[str, Any] = {f"train-{place}": mask for place, mask in enumerate(self.train)}
        masks |= {f"valid-{place}": mask for place, mask in enumerate(self.valid)}
        with new_file(path) as staged, staged.open("wb") as file:
            np.savez_compressed(file, **masks)

    def apply(self, train: list[Corpus], valid: list[Corpus]) -> tuple[list[Corpus], list[Corpus]]:
        """The parts of these whole corpora to train on, and to validate on."""
        trained = [replace(corpus, chosen=mask) for corpus, mask in zip(train, self.train, strict=True)]
        validated = [
            Corpus(corpus.name, corpus.index, mask, is_held_out=not mask.all())
            for corpus, mask in zip(valid or train, self.valid, strict=False)
            if mask.any()
        ]
        return trained, validated

    @property
    def fingerprint(self) -> str:
        """A hash of the rows that are not trained on."""
        digest = hashlib.blake2b(digest_size=8)
        for mask in self.train:
            digest.update(np.flatnonzero(~mask).astype("<i8").tobytes())
        return digest.hexdigest()


def _masks(stored: Any, split: str) -> list[np.ndarray]:
    count = sum(name.startswith(split) for name in stored)
    return [stored[f"{split}-{place}"] for place in range(count)]


def _fit(masks: list[np.ndarray], corpora: list[Corpus]) -> bool:
    return [mask.shape for mask in masks] == [corpus.chosen.shape for corpus in corpora]
