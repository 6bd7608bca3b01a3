"""Finds the audio, recordings, speakers and sentences that corpora share."""

from collections.abc import Iterator, Sequence

import numpy as np

from asr_train.core.utterance import Problem, Reason
from asr_train.data.corpus import Corpus
from asr_train.data.index.table import Index

_MARGIN_MS = 10  # at each end of a clip: rounded times may make neighbouring segments overlap by this much


def shares_audio(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """A mask of the chosen rows of which any part is also in a chosen row of the others, on whichever channel."""
    shared = np.zeros_like(corpus.chosen)
    for other in others:
        for column in ("recording", "place"):
            shared[_overlapping_rows(corpus, other, column)] = True
        is_unread = _has_unread_audio(corpus.index) or _has_unread_audio(other.index)
        shared[corpus.chosen] |= _is_among(_names(corpus, is_unread), _names(other, is_unread))
    return shared


def shares(column: str, corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """A mask of the chosen rows whose hash in this column is known, and is that of a chosen row of the others."""
    theirs = np.concatenate([other.index.columns[column][other.chosen] for other in others])
    shared = np.zeros_like(corpus.chosen)
    shared[corpus.chosen] = _is_among(corpus.index.columns[column][corpus.chosen], theirs)
    return shared


def shared_between(first: Corpus, second: Corpus) -> Iterator[Problem]:
    """The rows of `second` whose audio `first` has too, and one row for each speaker that they share."""
    for row in np.flatnonzero(shares_audio(second, [first])).tolist():
        yield Problem(second.index[row].id, Reason.SHARED_AUDIO, f"its audio is also in {first.name}", unusable=False)
    rows = np.flatnonzero(shares("speaker", second, [first]))
    _, first_of_each = np.unique(second.index.columns["speaker"][rows], return_index=True)
    for row in np.sort(rows[first_of_each]).tolist():
        utterance = second.index[row]
        detail = f"speaker {utterance.speaker} is also in {first.name}"
        yield Problem(utterance.id, Reason.SHARED_SPEAKER, detail, unusable=False)


def _overlapping_rows(corpus: Corpus, other: Corpus, column: str) -> np.ndarray:
    """The rows whose span overlaps that of a chosen row of the other with the same hash in this column."""
    rows = np.flatnonzero(shares(column, corpus, [other]))
    if not len(rows):
        return rows
    recordings = np.unique(corpus.index.columns[column][rows])
    other_rows = np.flatnonzero(_is_among(other.index.columns[column], recordings) & other.chosen)
    starts, stops = _spans(corpus.index, rows, column, recordings)
    other_starts, other_stops = _spans(other.index, other_rows, column, recordings)
    order = np.argsort(other_starts)
    reach = np.maximum.accumulate(np.append(0, other_stops[order]))  # the latest stop of the first N to start
    return np.asarray(rows[reach[other_starts[order].searchsorted(stops)] > starts])


def _spans(index: Index, rows: np.ndarray, column: str, recordings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' starts and stops on one line of time, along which the sorted `recordings` follow each other."""
    origins = recordings.searchsorted(index.columns[column][rows]).astype(np.int64) << 32
    starts = origins + index.columns["start_ms"][rows] + _MARGIN_MS
    stops = origins + index.columns["stop_ms"][rows] - _MARGIN_MS
    return starts, stops


def _names(corpus: Corpus, is_unread: bool) -> np.ndarray:
    """Hashes by which the chosen clips are known in any encoding. 0 if too little is known of one."""
    columns = {name: corpus.index.columns[name][corpus.chosen] for name in ("id", "label", "speaker", "samples")}
    names = columns["id"] ^ columns["label"] ^ columns["speaker"]
    if is_unread:  # then there is nothing better to go by
        return np.asarray(names)
    return np.where(columns["speaker"] != 0, names ^ columns["samples"], 0)


def _has_unread_audio(index: Index) -> bool:
    return bool(index.samples[index.columns["content"] == 0].any())


def _is_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each hash is known, that is not 0, and is one of the others."""
    known = np.sort(others[_may_be_among(others, hashes)])
    found = _may_be_among(hashes, known) & (hashes != 0)
    nearest = known[known.searchsorted(hashes[found]).clip(max=len(known) - 1)]
    found[found] = nearest == hashes[found]
    return found


def _may_be_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A quick test by the last 20 bits. One side is usually small, so it leaves little to sort."""
    sieve = np.zeros(1 << 20, bool)
    sieve[others & (len(sieve) - 1)] = True
    return np.asarray(sieve[hashes & (len(sieve) - 1)])
