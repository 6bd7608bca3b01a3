"""The hypotheses of a search that reads one frame after another."""

import heapq
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from asr_train.search.hotwords import START, Hotwords, Match
from asr_train.search.hypothesis import Emission, Hypothesis

Choices = list[tuple[float, int]]  # the likeliest classes with their log-probabilities, best first

# With hotwords, a class further down is tried too, if it is among so many and within so many nats of the best.
_MOST_CHOICES = 32
_MOST_BEHIND = 14.0
_ROWS_AT_ONCE = 128  # a whole recording's choices would leave the cache, and give the garbage collector work


@dataclass(eq=False, slots=True)
class Prefix:
    """The tokens so far, as a linked list, so that a frame costs the same however many there are."""

    key: int  # a hash of the tokens
    context: tuple[int, ...]  # the last few
    match: Match = START
    emission: Emission | None = None
    parent: "Prefix | None" = None

    def emissions(self) -> list[Emission]:
        found = []
        prefix = self
        while prefix.emission and prefix.parent:
            found.append(prefix.emission)
            prefix = prefix.parent
        return found[::-1]

    def key_after(self, token: int) -> int:
        return hash((self.key, token))


class Path(NamedTuple):
    prefix: Prefix
    score: float  # the log-probability of all its alignments that stayed within the beam
    in_blank: float = 1.0  # for CTC: the share of that probability that ends in a blank
    frame: int = 0  # for a transducer with durations: the next that it reads
    written: int = 0  # and the tokens that it has written in that frame


class Beam:
    def __init__(self, blank: int, size: int, hotwords: Hotwords | None = None, context: int = 1) -> None:
        self.blank = blank
        self.size = size
        self.hotwords = hotwords
        self.paths = [Path(Prefix(0, (blank,) * context), 0.0)]
        self.frames = 0

    def hypotheses(self) -> list[Hypothesis]:
        """Best first, as if the audio ended here."""
        found = []
        for path in heapq.nlargest(self.size, self.paths, self._final_score):
            emissions = path.prefix.emissions()
            tokens = [each.token for each in emissions]
            found.append(Hypothesis(tokens, self._final_score(path), emissions=emissions))
        return found

    def settle(self) -> None:
        """Keeps only the best hypothesis, and forgets its tokens but not their effect on those to come."""
        prefix, _, in_blank, *_ = max(self.paths, key=self._final_score)
        self.paths = [Path(Prefix(0, prefix.context, prefix.match._replace(earned=0.0)), 0.0, in_blank)]

    def choices(self, scores: Tensor) -> Iterator[Choices]:
        """For each row of [rows, classes]. With the blank, one more than the beam's size may be needed."""
        usual = self.size + 1
        count = min(max(usual, _MOST_CHOICES) if self.hotwords else usual, scores.shape[1])
        for part in scores.split(_ROWS_AT_ONCE):
            top = part.topk(count)
            for values, classes in zip(top.values.tolist(), top.indices.tolist(), strict=True):
                row = list(zip(values, classes, strict=True))
                yield row[:usual] + [each for each in row[usual:] if each[0] > values[0] - _MOST_BEHIND]

    def longer(self, prefix: Prefix, token: int, log_probability: float, frames: int = 1) -> Prefix:
        match = self.hotwords.after(prefix.match, token) if self.hotwords else START
        emission = Emission(token, self.frames, log_probability, frames)
        return Prefix(prefix.key_after(token), (*prefix.context[1:], token), match, emission, prefix)

    def keep_best(self, paths: Collection[Path]) -> None:
        """Ends a frame."""
        self.frames += 1
        if not paths:  # the model's scores are NaN
            self.paths = [self.paths[0]._replace(score=-math.inf)]
            return
        self.paths = heapq.nlargest(self.size, paths, lambda path: path.score + path.prefix.match.bonus)
        if self.hotwords:  # or those that only begin like a hotword would crowd out what was really said
            plain = heapq.nlargest((self.size + 1) // 2, paths, lambda path: path.score + path.prefix.match.earned)
            self.paths += [path for path in plain if path not in self.paths]

    def _final_score(self, path: Path) -> float:
        return path.score + (self.hotwords.at_the_end(path.prefix.match) if self.hotwords else 0.0)
