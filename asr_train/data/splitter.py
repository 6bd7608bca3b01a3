"""Chooses the clips to hold out of all training corpora together.

Clips are held out in groups. The first grouping keeps speakers and recordings whole, and a corpus whose groups are too
large for its quota goes on to the next. Each group draws a number from a hash of its speaker or recording, and is held
out if that is below the share. So no choice depends on the seed, the order of the rows, or any other group. Only if
the result is too far from the share are the last groups given back, or the next ones added.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asr_train.core.seeds import scramble

_STRETCH_MS = 30_000
_ROUNDING = 1e-9

# What is counted of some clips, each as a share of the corpus. The first three count only candidates.
_WORDS, _CLIPS, _AUDIO, _ALL_CLIPS, _ALL_AUDIO = range(5)


class Clips(NamedTuple):
    """The clips of all corpora. Each field is [clips], and all but the first two are columns of the index."""

    corpus: np.ndarray  # its number
    is_candidate: np.ndarray  # whether it can be validated on. Another clip only goes along with its group
    samples: np.ndarray
    words: np.ndarray
    speaker: np.ndarray
    recording: np.ndarray
    start_ms: np.ndarray


class Quota(NamedTuple):
    """How much to hold out of one corpus. Each is a share of its clips or of its audio, whichever is the larger."""

    share: float
    low: float  # from here to `high`, the draw stands
    high: float
    least: float  # from here to `most`, keeping groups whole matters more than the share
    most: float
    words: float = 0.0  # this share, the next, and that many groups are to be reached too, if they fit in `most`
    clips: float = 0.0
    groups: int = 0

    @classmethod
    def about(cls, share: float, limit: float = 1.0) -> "Quota":
        """The quota for about this share, and never more than `limit`."""
        share = min(share, limit)
        limit = min(limit, (1 + share) / 2)
        return cls(
            share=share,
            low=share - min(0.4 * share, 0.1),
            high=min(share + min(0.5 * share, 0.1), limit),
            least=share / 2,
            most=min(share + min(3 * share, 0.15), limit),
        )


def hold_out(clips: Clips, quotas: Sequence[Quota]) -> np.ndarray:
    """A mask of the clips to take out of training. A corpus gives none if even one clip is more than its quota."""
    amounts = _amounts(clips, len(quotas))
    held = np.zeros(len(clips.corpus), bool)
    totals = np.zeros((len(quotas), len(amounts)))
    for grouping in _GROUPINGS:
        wanting = [number for number, quota in enumerate(quotas) if _reached(totals[number]) < quota.least]
        if not wanting:
            break
        rows = np.flatnonzero(~held)
        draws, group_of_row = np.unique(grouping(clips)[rows], return_inverse=True)
        choice = _Choice(group_of_row, clips.corpus[rows], amounts[:, rows], quotas, totals)
        choice.take_drawn(draws / 2.0**64, wanting)
        choice.fill_up(wanting)
        held[rows] = choice.taken[group_of_row]
        totals = choice.totals
    return held


def _amounts(clips: Clips, corpora: int) -> np.ndarray:
    """[5, clips]: what each clip counts for in its corpus."""
    candidate = clips.is_candidate
    counts = (clips.words * candidate, candidate, clips.samples * candidate, np.ones_like(candidate), clips.samples)
    return np.stack([each / np.bincount(clips.corpus, each, corpora).clip(min=1)[clips.corpus] for each in counts])


def _reached(totals: np.ndarray) -> float:
    """The share of a corpus that these totals give to validate on."""
    return float(max(totals[_CLIPS], totals[_AUDIO])) + _ROUNDING


def _lacks_text(totals: np.ndarray, quota: Quota) -> bool:
    return bool(totals[_WORDS] + _ROUNDING < quota.words or totals[_CLIPS] + _ROUNDING < quota.clips)


def _cost(totals: np.ndarray) -> np.ndarray:
    """The share of a corpus that each of [..., 5] totals takes from training."""
    return np.asarray(totals[..., _CLIPS:].max(-1) - _ROUNDING)


class _Choice:
    """The groups that are taken of one grouping. Groups are numbered in the order of their draws.

    A part is a group's clips in one corpus. The parts are sorted by group.
    """

    def __init__(
        self, group: np.ndarray, corpus: np.ndarray, amounts: np.ndarray, quotas: Sequence[Quota], totals: np.ndarray
    ) -> None:
        parts, part_of_row = np.unique(group * len(quotas) + corpus, return_inverse=True)
        self.group, self.corpus = np.divmod(parts, len(quotas))  # [parts]
        self.amounts = np.stack([np.bincount(part_of_row, each) for each in amounts], 1)  # [parts, 5]
        self.quotas = quotas
        self.totals = totals.copy()  # [corpora, 5], with what earlier groupings held out
        self.taken = np.zeros(self.group[-1] + 1, bool)

    def take_drawn(self, draws: np.ndarray, wanting: Sequence[int]) -> None:
        """Takes the groups whose draw is below their corpus's share, but for the last ones of too many."""
        shares = np.zeros(len(self.quotas))
        shares[wanting] = [self.quotas[number].share for number in wanting]
        highs = np.array([quota.high for quota in self.quotas])
        is_drawn = (draws[self.group] < shares[self.corpus]) & (self.amounts[:, _CLIPS] > 0)
        self.taken[self.group[is_drawn]] = True
        self.taken[self.group[_cost(self.amounts) > highs[self.corpus]]] = False
        drawn = np.flatnonzero(self.taken[self.group])
        for number, high in enumerate(highs):
            parts = drawn[(self.corpus[drawn] == number) & self.taken[self.group[drawn]]]
            running = self.totals[number] + self.amounts[parts].cumsum(0)
            self.taken[self.group[parts[_cost(running) > high]]] = False
        kept = drawn[self.taken[self.group[drawn]]]
        np.add.at(self.totals, self.corpus[kept], self.amounts[kept])

    def fill_up(self, wanting: Sequence[int]) -> None:
        """Takes the next groups for each corpus that has too little: first those that keep it nearest to its share."""
        highs = np.array([quota.high for quota in self.quotas])
        mosts = np.array([quota.most for quota in self.quotas])
        for number in wanting:
            self._fill(number, self.quotas[number].low, highs)
        for leeway in (1 / 3, 2 / 3, 1):
            for number in wanting:
                self._fill(number, self.quotas[number].least, highs + leeway * (mosts - highs))

    def _fill(self, number: int, share: float, ceilings: np.ndarray) -> None:
        quota = self.quotas[number]
        totals = self.totals[number]
        offered = self.group[(self.corpus == number) & (self.amounts[:, _CLIPS] > 0)]
        count = np.count_nonzero(self.taken[offered])
        groups = self._fitting(offered, ceilings)
        while _reached(totals) < share or count < quota.groups or _lacks_text(totals, quota):
            group = next(groups, None)
            if group is None:
                return
            parts = self._parts_of(group)
            self.totals[self.corpus[parts]] += self.amounts[parts]
            self.taken[group] = True
            count += 1

    def _fitting(self, offered: np.ndarray, ceilings: np.ndarray) -> Iterator[int]:
        """Those of the offered groups that are free, and that take no corpus over its ceiling when their turn comes."""
        is_open = ~self.taken
        is_open[self.group[_cost(self.totals[self.corpus] + self.amounts) > ceilings[self.corpus]]] = False
        for group in offered[is_open[offered]]:
            parts = self._parts_of(group)
            corpora = self.corpus[parts]
            if (_cost(self.totals[corpora] + self.amounts[parts]) <= ceilings[corpora]).all():
                yield group

    def _parts_of(self, group: int) -> slice:
        return slice(*self.group.searchsorted([group, group + 1]))


# A grouping gives each clip the draw of its group, as 64 bits.


def _by_speaker_and_recording(clips: Clips) -> np.ndarray:
    """Groups all clips that a chain of shared speakers and recordings joins."""
    is_known = clips.speaker != 0
    if not is_known.any():
        return _by_recording(clips)
    speakers, speaker = np.unique(clips.speaker[is_known], return_inverse=True)
    recordings, recording = np.unique(clips.recording, return_inverse=True)
    heard_in = np.full(len(recordings), -1)  # one of each recording's speakers
    heard_in[recording[is_known]] = speaker
    names = speakers[_components(len(speakers), speaker, heard_in[recording[is_known]])]
    return scramble(0, np.where(heard_in >= 0, names[heard_in], recordings))[recording]


def _by_recording(clips: Clips) -> np.ndarray:
    return scramble(0, clips.recording)


def _by_speaker(clips: Clips) -> np.ndarray:
    return np.where(clips.speaker != 0, scramble(0, clips.speaker), _by_clip(clips))


def _by_clip(clips: Clips) -> np.ndarray:
    """Neighbours in a recording get consecutive draws, so that it is cut in few places."""
    stretch, offset = np.divmod(clips.start_ms, _STRETCH_MS)
    return np.asarray(scramble(clips.recording.astype(np.uint64), stretch) + offset.astype(np.uint64))


_GROUPINGS: tuple[Callable[[Clips], np.ndarray], ...] = (
    _by_speaker_and_recording,
    _by_recording,
    _by_speaker,
    _by_clip,
)


def _components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the lowest one that it is connected to by the edges from `first` to `second`."""
    root = np.arange(count)
    while True:
        is_apart = root[first] != root[second]
        if not is_apart.any():
            return root
        first = root[first[is_apart]]
        second = root[second[is_apart]]
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while (root[root] != root).any():
            root = root[root]
