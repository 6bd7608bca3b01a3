"""Divides a run's data into what it trains on and what it validates on."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from asr_train.core.errors import UserError, duration
from asr_train.core.seeds import scramble
from asr_train.core.utterance import SAMPLE_RATE, Problem, Reason
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus, untranscribed, whole_corpus
from asr_train.data.index.cache import open_index
from asr_train.data.index.measured import Measurements
from asr_train.data.index.table import Index

logger = logging.getLogger(__name__)


def open_corpora(
    config: DataConfig, cache: Path, rebuild: bool, measured: Measurements | None = None
) -> tuple[list[Corpus], list[Corpus]]:
    """The training and the validation sets, before any row is skipped or filtered."""
    train = _open_split(config, "train", cache, rebuild, measured)
    valid = _open_split(config, "valid", cache, rebuild, measured)
    if config.valid_share:
        train, valid = _hold_out(train, config)
    return train, [_bounded(corpus, config.max_valid_hours) for corpus in valid]


def _open_split(
    config: DataConfig, split: Literal["train", "valid"], cache: Path, rebuild: bool, measured: Measurements | None
) -> list[Corpus]:
    corpora = []
    for place, (name, entry) in enumerate(config.corpora(split).items()):
        index = open_index(entry.path, config.read_options(entry, split), cache, rebuild)
        if measured:
            index = measured.apply(f"{split}-{place}", index)
        corpora.append(whole_corpus(name, index, entry.weight))
    return corpora


def _hold_out(corpora: list[Corpus], config: DataConfig) -> tuple[list[Corpus], list[Corpus]]:
    """Divides each corpus into a part to train on and a part to validate on."""
    train = []
    valid = []
    for corpus in corpora:
        held = _held_out(corpus, _share_to_hold(corpus, config)) & ~untranscribed(corpus.index)
        train.append(replace(corpus, chosen=~held))
        if not held.any():
            continue
        valid.append(Corpus(corpus.name, corpus.index, held, is_held_out=True))
        if corpus.index.fetches_whole_groups:
            logger.warning(
                "Each validation fetches whole row groups or tar files for the few clips that are held out of %s. "
                "A set of its own in data.valid is much faster.",
                corpus.name,
            )
    if not valid:
        raise UserError("data.valid_share holds out no utterance that has a transcript. Name a set in data.valid.")
    return train, valid


def _share_to_hold(corpus: Corpus, config: DataConfig) -> float:
    """The share to hold out: no more than is validated on, since the rest would be lost to training."""
    hours = config.max_valid_hours
    if not hours or config.valid_share * corpus.seconds <= 3600 * hours:
        return config.valid_share
    share = 3600 * hours / corpus.seconds
    logger.warning("Only %.2g of %s is held out (data.max_valid_hours=%g).", share, corpus.name, hours)
    return share


def _bounded(corpus: Corpus, hours: float | None) -> Corpus:
    if not hours or corpus.seconds <= 3600 * hours:
        return corpus
    part = sample_of(corpus, 3600 * hours)
    logger.warning(
        "Since %s has %s, only %d of its %d utterances are validated on (data.max_valid_hours=%g).",
        corpus.title,
        duration(corpus.seconds),
        len(part),
        len(corpus),
        hours,
    )
    return part


def sample_of(corpus: Corpus, seconds: float) -> Corpus:
    """A part with at most that much audio, but at least one utterance. A hash of the IDs chooses, not the seed."""
    rows = corpus.rows
    rows = rows[np.argsort(scramble(1, corpus.index.columns["id"][rows]), kind="stable")]
    fitting = int(np.count_nonzero(corpus.index.samples[rows].cumsum(dtype=np.int64) <= seconds * SAMPLE_RATE))
    chosen = np.zeros_like(corpus.chosen)
    chosen[rows[: max(fitting, 1)]] = True
    return replace(corpus, chosen=chosen)


def _held_out(corpus: Corpus, share: float) -> np.ndarray:
    """A mask of the rows to hold out: whole speakers, where known. A hash of their names chooses, not the seed."""
    columns = corpus.index.columns
    groups = np.where(columns["speaker"] != 0, columns["speaker"], columns["id"])
    if (groups == groups[0]).all():
        groups = columns["id"]
    keys, group_of_row, sizes = np.unique(scramble(0, groups), return_inverse=True, return_counts=True)
    if len(keys) < 2:
        raise UserError(f"data.valid_share cannot split {corpus.name}, which has one utterance. Set it to 0.")
    last = int(np.abs(sizes.cumsum()[:-1] - share * len(groups)).argmin())
    return np.asarray(group_of_row <= last)


def shared_between(first: Corpus, second: Corpus, speakers: bool = True) -> Iterator[Problem]:
    """The rows of `second` whose audio `first` has too, and one row for each speaker that they share."""
    ours = first.index.columns
    theirs = second.index.columns
    if _has_unread_audio(first.index) or _has_unread_audio(second.index):
        # That has no hash, so the same ID with the same text is taken for the same audio.
        rows = _rows_among(theirs["id"] ^ theirs["label"], second, ours["id"] ^ ours["label"], first)
    else:
        rows = _rows_among(theirs["content"], second, ours["content"], first)
    for row in rows.tolist():
        yield Problem(second.index[row].id, Reason.SHARED_AUDIO, f"its audio is also in {first.name}", unusable=False)
    if not speakers:
        return
    rows = _rows_among(theirs["speaker"], second, ours["speaker"], first)
    _, first_of_each = np.unique(theirs["speaker"][rows], return_index=True)
    for row in np.sort(rows[first_of_each]).tolist():
        utterance = second.index[row]
        detail = f"speaker {utterance.speaker} is also in {first.name}"
        yield Problem(utterance.id, Reason.SHARED_SPEAKER, detail, unusable=False)


def _rows_among(hashes: np.ndarray, corpus: Corpus, other_hashes: np.ndarray, other: Corpus) -> np.ndarray:
    """The chosen rows of a corpus whose hash is not 0, and is that of a chosen row of the other too."""
    known = np.sort(other_hashes[other.chosen])
    nearest = known[known.searchsorted(hashes).clip(max=len(known) - 1)]
    return np.flatnonzero((nearest == hashes) & corpus.chosen & (hashes != 0))


def _has_unread_audio(index: Index) -> bool:
    return bool(index.samples[index.columns["content"] == 0].any())
