"""Search over one clip's CTC log-probabilities, [frames, classes] on the host."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from asr_train.search.beam import Beam, Path, Prefix
from asr_train.search.hypothesis import Hypothesis


class GreedyBeam(Beam):
    """The likeliest path, with repeats merged and blanks removed."""

    def read(self, scores: Tensor) -> None:
        ((prefix, total, in_blank, *_),) = self.paths
        (best, classes) = scores.max(-1)
        last = self.blank if in_blank else prefix.context[-1]
        for score, token in zip(best.tolist(), classes.tolist(), strict=True):
            if token not in (last, self.blank):
                prefix = self.longer(prefix, token, score)
            last = token
            self.frames = self.frames + 1
        self.paths = [Path(prefix, total + best.sum().item(), float(last == self.blank))]


@dataclass(slots=True)
class _Sum:
    """The probability of a prefix within a frame, relative to the best path before it."""

    prefix: Prefix
    largest: float  # of its parts; that one's alignment gives the times
    in_blank: float = 0.0
    in_token: float = 0.0


class PrefixBeam(Beam):
    """A score sums over all of a sequence's paths that stayed within the beam."""

    def read(self, scores: Tensor) -> None:
        for choices in self.choices(scores):
            scale = max(path.score for path in self.paths)
            sums = self._sums([(math.exp(score), score, token) for score, token in choices], scale)
            totals = [(each, total) for each in sums if (total := each.in_blank + each.in_token) > 0]
            self.keep_best(
                [Path(each.prefix, scale + math.log(total), each.in_blank / total) for each, total in totals]
            )

    def _sums(self, choices: list[tuple[float, float, int]], scale: float) -> Iterable[_Sum]:
        sums = {path.prefix.key: _Sum(path.prefix, 0.0) for path in self.paths}
        for prefix, path_score, in_blank, _, _ in self.paths:
            so_far = math.exp(path_score - scale)
            same = sums[prefix.key]
            for probability, score, token in choices:
                part = so_far * probability
                if token == self.blank:
                    same.in_blank, same.largest = same.in_blank + part, max(same.largest, part)
                    continue
                if token == prefix.context[-1]:  # only after a blank is it a second token
                    repeated = part * (1 - in_blank)
                    part = part * in_blank
                    same.in_token, same.largest = same.in_token + repeated, max(same.largest, repeated)
                longer = sums.get(key := prefix.key_after(token))
                if not longer:
                    longer = sums[key] = _Sum(self.longer(prefix, token, score), part)
                elif part > longer.largest:
                    longer.prefix = self.longer(prefix, token, score)
                    longer.largest = part
                longer.in_token += part
        return sums.values()


def greedy(scores: Tensor, blank: int) -> Hypothesis:
    (beam := GreedyBeam(blank, 1)).read(scores)
    return beam.hypotheses()[0]


def collapse(path: list[int], blank: int) -> list[int]:
    return [token for token, _ in groupby(path) if token != blank]


def log_likelihood(scores: Tensor, tokens: list[int], blank: int) -> float:
    """Over all paths."""
    sizes = torch.tensor(len(scores)), torch.tensor(len(tokens))
    return -torch.nn.functional.ctc_loss(scores, torch.tensor(tokens, dtype=torch.long), *sizes, blank, "sum").item()


def prefix_beam(scores: Tensor, blank: int, beam: int) -> list[Hypothesis]:
    """Best first."""
    (search := PrefixBeam(blank, beam)).read(scores)
    return search.hypotheses()
