"""Sums over all paths of a token-and-duration transducer (Xu et al., 2023), with one step for each diagonal.

From the node (t, u), a blank of duration d leads to (t + d, u), and a token to (t + d, u + 1). A path starts at (0, 0)
and ends with a blank that lands exactly on (frames, tokens). In a plain RNN-T, blanks last 1 and tokens 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import length_mask
from asr_train.models.heads.transducer.paths import STAY, Move, sum_over_paths

_LOGITS_ON_A_CPU = 1 << 21  # at a time; the cache should hold them
_LOGITS_ON_A_GPU = 1 << 26
_RARELY = 1e-7  # a node that paths visit less often adds less to the gradient than rounding does


class Arc(NamedTuple):
    tokens: int  # that it writes: 0 for a blank, or 1
    frames: int


def arcs_of(durations: Sequence[int]) -> list[Arc]:
    """The arcs that leave each node. Without durations, they are a plain RNN-T's."""
    if not durations:
        return [Arc(0, 1), Arc(1, 0)]
    return [Arc(tokens, frames) for tokens in (0, 1) for frames in durations if tokens or frames]


class Logits(Protocol):
    """The joiner's outputs, which have the classes and then the durations. They are computed only when asked for."""

    @property
    def classes(self) -> int: ...

    def within(self, row: int, frames: slice, positions: slice) -> Tensor:
        """[frames, positions, outputs]"""

    def at(self, rows: Tensor, frames: Tensor, positions: Tensor) -> Tensor:
        """[nodes, outputs]"""


def losses(logits: Logits, targets: Tensor, sizes: Tensor, blank: int, durations: Sequence[int]) -> Tensor:
    """[rows] of negative log-likelihoods. `targets` is [rows, tokens + 1], and `sizes` is [rows, 2], on the host.

    All nodes are scored a piece at a time, without gradients. Only the few that paths visit are scored again, with
    them. So the loss is the full one, and no tensor of frames x tokens x classes is held.
    """
    arcs = arcs_of(durations)
    most_nodes = (_LOGITS_ON_A_CPU if targets.is_cpu else _LOGITS_ON_A_GPU) // logits.classes
    with torch.no_grad():
        shape = (len(targets), int(sizes[:, 0].max()), targets.shape[1], len(arcs))
        scores = targets.new_zeros(shape, dtype=torch.float32)
        for row, (frames, tokens) in enumerate(sizes.tolist()):
            own = slice(tokens + 1)
            step = max(1, most_nodes // (tokens + 1))
            for start in range(0, frames, step):
                piece = slice(start, min(start + step, frames))
                found = logits.within(row, piece, own)
                due = targets[row, own].expand(found.shape[:2])
                scores[row, piece, own] = _arc_scores(found, due, blank, durations)
        frame_counts, token_counts = sizes.T.to(targets.device, non_blocking=True)
        totals, taken = _sum_over_paths(scores, arcs, frame_counts, token_counts)
    if not torch.is_grad_enabled():
        return totals
    rows, times, positions = (taken.sum(3) > _RARELY).nonzero().T.unbind()
    scores = _arc_scores(logits.at(rows, times, positions), targets[rows, positions], blank, durations)
    zeros_with_the_gradient = (taken[rows, times, positions] * (scores.detach() - scores)).sum(1)
    return totals.index_add(0, rows, zeros_with_the_gradient)


def _arc_scores(logits: Tensor, targets: Tensor, blank: int, durations: Sequence[int]) -> Tensor:
    """[..., classes + durations], and [...] of the token that is due -> [..., arcs] of log-probabilities."""
    by_class, by_duration = logits.float().split([logits.shape[-1] - len(durations), len(durations)], -1)
    picked = by_class.log_softmax(-1).gather(-1, F.pad(targets[..., None], (1, 0), value=blank))
    if not durations:
        return picked
    lasting = by_duration.log_softmax(-1)
    moving = lasting[..., 1:] if durations[0] == 0 else lasting  # a blank cannot last no frame
    return torch.cat([picked[..., :1] + moving, picked[..., 1:] + lasting], -1)


def _sum_over_paths(scores: Tensor, arcs: Sequence[Arc], frames: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [rows, frames, tokens + 1, arcs] of log-probabilities, and [rows] of lengths on the same device.

    Returns [rows] of negative log-likelihoods, and the probability that a path takes each arc. That is minus the
    arc's gradient. A row without any path has an infinite loss, and probabilities of 0.
    """
    rows, length, positions, _ = scores.shape
    times = torch.arange(length, device=scores.device)
    places = torch.arange(positions, device=scores.device)
    diagonals = (times[:, None] + places)[None, :, :, None].expand_as(scores)  # t + u
    exists = torch.stack([_exists(arc, frames, tokens, length, positions) for arc in arcs], 3)
    steps = length + positions - 1
    by_diagonal = scores.new_full((rows, steps, positions, len(arcs)), -torch.inf)
    by_diagonal.scatter_(1, diagonals, scores.where(exists, -torch.inf))
    moves = [Move(sum(arc), arc.tokens) for arc in arcs]
    leaving = dict(zip(moves, by_diagonal.unbind(3), strict=True))
    if STAY not in leaving:
        leaving[STAY] = scores.new_full((rows, steps, positions), -torch.inf)
    is_unfinished = length_mask(frames + tokens, steps)[:, :, None]
    leaving[STAY] = leaving[STAY].where(is_unfinished, 0)  # a finished path waits at no cost
    totals, by_move = sum_over_paths(leaving, tokens)
    taken = torch.stack([by_move[move] for move in moves], 3).gather(1, diagonals)
    return -totals.float(), taken * exists


def _exists(arc: Arc, frames: Tensor, tokens: Tensor, length: int, positions: int) -> Tensor:
    """[rows, length, positions]: the nodes that have this arc. Only a blank may land on the last frame's end."""
    has_time = length_mask(frames + 1 - sum(arc), length)
    has_tokens = length_mask(tokens + 1 - arc.tokens, positions)
    return has_time[:, :, None] & has_tokens[:, None]
