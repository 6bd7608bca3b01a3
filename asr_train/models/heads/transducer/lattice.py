"""Sums over all paths through a transducer's lattice, with one step for each frame, or for each diagonal.

At the node (t, u), u tokens have been written and frame t is being read. A blank leads to (t + 1, u). A token leads to
(t, u + 1), or to (t + 1, u + 1) if there is one token a frame. A path starts at (0, 0) and ends at (frames, tokens).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_train.core.batch import length_mask

_NEGLIGIBLE = -80.0  # a log-probability near the end of float32's range


class Lattice(NamedTuple):
    """All on the device."""

    frames: Tensor  # [rows]
    tokens: Tensor  # [rows]
    one_token_a_frame: bool

    def losses(self, blanks: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the log-probabilities of the two arcs that leave each node, as [rows, frames, tokens + 1].

        Returns [rows] of negative log-likelihoods, and the probability that a path visits each node.
        """
        return _SumOverPaths.apply(blanks, labels, self)


class _SumOverPaths(torch.autograd.Function):
    """An arc's gradient is minus the probability that a path takes it, so nothing of the steps is kept."""

    @staticmethod
    def forward(context: Any, blanks: Tensor, labels: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
        totals, by_blank, by_label = (each.to(blanks.dtype) for each in _forward_backward(blanks, labels, lattice))
        context.save_for_backward(by_blank, by_label)
        context.mark_non_differentiable(visits := by_blank + by_label)
        return -totals, visits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (by_blank, by_label) = context.saved_tensors
        scale = -gradients[0][:, None, None]
        return by_blank * scale, by_label * scale, None


def _forward_backward(blanks: Tensor, labels: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor, Tensor]:
    """The log-likelihoods, and the probabilities of taking each blank and each label."""
    _, length, positions = blanks.shape
    is_frame = length_mask(lattice.frames, length)[:, :, None]
    blanks = blanks.where(is_frame, 0)  # after its last frame, a path waits at no cost
    labels = labels.where(is_frame & length_mask(lattice.tokens, positions)[:, None], -torch.inf)
    if lattice.one_token_a_frame:
        totals, by_blank, by_label = _by_steps(blanks, labels, lattice.tokens)
    else:  # each arc then leads from one diagonal, t + u, to the next
        times, places = (torch.arange(size, device=blanks.device) for size in (length, positions))
        diagonals = (times[:, None] + places).expand_as(blanks)
        shape = len(blanks), length + positions - 1, positions
        stays = blanks.new_zeros(shape).scatter(1, diagonals, blanks)
        moves = labels.new_full(shape, -torch.inf).scatter(1, diagonals, labels)
        totals, by_blank, by_label = _by_steps(stays, moves, lattice.tokens)
        by_blank = by_blank.gather(1, diagonals)
        by_label = by_label.gather(1, diagonals)
    return totals, by_blank * is_frame, by_label


def _by_steps(stays: Tensor, moves: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for [rows, steps, positions], where each step stays at a position or moves to the next."""
    rows, steps, positions = stays.shape
    # The backward pass is the forward pass of the mirrored lattice, so one loop does both, as twice the rows.
    # It is in float64, since a probability comes from the difference of two sums of hundreds of nats.
    arcs = stays.new_empty((2 * rows, steps, 2, positions), dtype=torch.float64)  # into each node: a move, and a stay
    arcs[:rows, :, 0] = moves.roll(1, 2)
    arcs[rows:, :, 0] = moves.flip(1, 2)
    arcs[:rows, :, 1] = stays
    arcs[rows:, :, 1] = stays.flip(1, 2)
    sums = arcs.new_full((2 * rows, steps + 1, 1 + positions), -torch.inf)
    nodes = sums[:, :, 1:]
    origins = sums[:, :-1].unfold(2, positions, 1)
    nodes[:, 0].scatter_(1, torch.cat([torch.zeros_like(ends), positions - 1 - ends])[:, None], 0)
    for origin, arc, reached in zip(origins.unbind(1), arcs.unbind(1), nodes[:, 1:].unbind(1), strict=True):
        torch.logaddexp(*(origin + arc).unbind(1), out=reached)

    behind = sums[rows:].flip(1, 2)  # the log-probability of finishing from each node
    totals = behind[:, 0, 0]
    ahead = nodes[:rows, :-1] - totals[:, None, None]
    by_stay = (ahead + behind[:, 1:, :-1]).to(stays.dtype).add_(stays)
    by_move = (ahead + behind[:, 1:, 1:]).to(moves.dtype).add_(moves)
    return totals, _probabilities(by_stay), _probabilities(by_move)


def _probabilities(logs: Tensor) -> Tensor:
    """Most would underflow, and for those a CPU's `exp` is ten times slower. So the smallest are set to 0 instead."""
    return logs.clamp_min(_NEGLIGIBLE).exp_().mul_(logs > _NEGLIGIBLE)
