"""Sums over all paths through a transducer's lattice, with one step for each frame, or for each diagonal.

At the node (t, u), u tokens have been written and frame t is being read. A blank leads to (t + 1, u). A token leads to
(t, u + 1), or to (t + 1, u + 1) if there is one token a frame. A path starts at (0, 0) and ends at (frames, tokens).

Pruning finds a narrow band of the lattice with a simple joiner that only adds. The real joiner is computed only there.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import length_mask
from asr_train.models.heads.transducer.paths import STAY, Move, sum_over_paths

_MOVE = Move(1, 1)
_PREDICTOR_ALONE = 0.25  # its share of each simple score, which keeps the predictor a language model


class Lattice(NamedTuple):
    """The sizes of a batch's lattices, on the device."""

    frames: Tensor  # [rows]
    tokens: Tensor  # [rows]
    one_token_a_frame: bool

    def losses(self, blanks: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the log-probabilities of the two arcs that leave each node, as [rows, frames, tokens + 1].

        Returns [rows] of negative log-likelihoods, and the probability that a path visits each node.
        """
        return _SumOverPaths.apply(blanks, labels, self)


class _SumOverPaths(torch.autograd.Function):
    """The loss, which keeps nothing of its steps: an arc's gradient is minus the probability that a path takes it."""

    @staticmethod
    def forward(context: Any, blanks: Tensor, labels: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
        totals, by_blank, by_label = (each.to(blanks.dtype) for each in _forward_backward(blanks, labels, lattice))
        context.save_for_backward(by_blank, by_label)
        visits = by_blank + by_label
        context.mark_non_differentiable(visits)
        return -totals, visits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        by_blank, by_label = context.saved_tensors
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
        times = torch.arange(length, device=blanks.device)
        places = torch.arange(positions, device=blanks.device)
        diagonals = (times[:, None] + places).expand_as(blanks)
        shape = (len(blanks), length + positions - 1, positions)
        stays = blanks.new_zeros(shape).scatter(1, diagonals, blanks)
        moves = labels.new_full(shape, -torch.inf).scatter(1, diagonals, labels)
        totals, by_blank, by_label = _by_steps(stays, moves, lattice.tokens)
        by_blank = by_blank.gather(1, diagonals)
        by_label = by_label.gather(1, diagonals)
    return totals, by_blank * is_frame, by_label


def _by_steps(stays: Tensor, moves: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for [rows, steps, positions], where each step stays at a position or moves to the next."""
    totals, taken = sum_over_paths({STAY: stays, _MOVE: moves}, ends)
    return totals, taken[STAY], taken[_MOVE]


def simple_scores(by_frame: Tensor, by_position: Tensor, targets: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """The blanks and labels of a lattice whose logits at (t, u) are by_frame[t] + by_position[u].

    The encoder gives `by_frame`, [rows, frames, classes], and the predictor `by_position`, [rows, tokens + 1, classes].
    `targets` is [rows, tokens + 1].
    """
    with torch.autocast("cpu" if by_frame.is_cpu else "cuda", enabled=False):
        by_frame = by_frame.float().log_softmax(2)
        by_position = by_position.float().log_softmax(2)
        # The sum over classes is a matrix product, so no tensor of frames x tokens x classes is made.
        normalisers = (by_frame.exp() @ by_position.exp().mT).clamp_min(torch.finfo(torch.float32).tiny).log()
    blanks = by_frame[:, :, blank, None] - normalisers
    labels = by_frame.gather(2, targets[:, None].expand_as(normalisers)) - normalisers
    return (
        by_position[:, None, :, blank].add(blanks, alpha=1 - _PREDICTOR_ALONE),
        by_position.gather(2, targets[:, :, None]).mT.add(labels, alpha=1 - _PREDICTOR_ALONE),
    )


def band(visits: Tensor, lattice: Lattice, size: int) -> Tensor:
    """[rows, frames, size]: each frame's most visited run of token positions, moved until a path leads through all."""
    _, length, positions = visits.shape
    offsets = torch.arange(min(size, positions), device=visits.device)
    # Where several runs hold all visits, rounding must not choose, since it differs from batch to batch.
    preference = 1 - 0.1 * ((offsets + 0.75) / size - 0.5).square()
    starts = (visits.unfold(2, len(offsets), 1) * preference).sum(3).argmax(2)
    most_rise = 1 if lattice.one_token_a_frame else size - 1
    reachable = most_rise * torch.arange(length, device=visits.device)
    last = (lattice.tokens + 1 - size).clamp_min(0)[:, None]
    needed = last - most_rise * (lattice.frames[:, None] - 1) + reachable  # to get to the last start in time
    starts = starts.minimum(reachable).maximum(needed).minimum(last).cummax(1).values
    starts = (starts - reachable).flip(1).cummax(1).values.flip(1) + reachable  # begins a steep rise earlier
    return starts[:, :, None] + offsets


def arc_scores(logits: Tensor, targets: Tensor, places: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """The blanks and labels of the whole lattice, from [rows, frames, size, classes] at the band's `places`."""
    rows, length, _ = places.shape
    wanted = targets.gather(1, places.flatten(1)).view_as(places)
    picked = logits.float().log_softmax(3).gather(3, F.pad(wanted[..., None], (1, 0), value=blank))
    outside = picked.new_full((rows, length, targets.shape[1]), -torch.inf)
    return outside.scatter(2, places, picked[..., 0]), outside.scatter(2, places, picked[..., 1])
