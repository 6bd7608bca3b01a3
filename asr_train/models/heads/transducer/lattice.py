"""Sums over all paths through a transducer's lattice, with one scan along time for each token.

At the node (t, u), u tokens have been written and frame t is being read. A blank leads to (t + 1, u). A token leads to
(t, u + 1), or to (t + 1, u + 1) if there is one token a frame. A path starts at (0, 0) and ends at (frames, tokens).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import length_mask

# For an arc that was pruned. A scan subtracts running sums of blanks from each other, so these must be finite.
IMPOSSIBLE = -1e5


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
    """An arc's gradient is minus the probability that a path takes it, so nothing of the scans is kept."""

    @staticmethod
    def forward(context: Any, blanks: Tensor, labels: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
        totals, by_blank, by_label = (each.to(blanks.dtype) for each in _forward_backward(blanks, labels, lattice))
        context.save_for_backward(by_blank, by_label)
        context.mark_non_differentiable(visits := by_blank + by_label)
        return -totals, visits

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (by_blank, by_label), scale = context.saved_tensors, -gradients[0][:, None, None]
        return by_blank * scale, by_label * scale, None


def _forward_backward(blanks: Tensor, labels: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor, Tensor]:
    """The log-likelihoods, and the probabilities of taking each blank and each label."""
    _, length, positions = blanks.shape
    is_frame, is_token = length_mask(lattice.frames, length), length_mask(lattice.tokens, positions)
    # From here on [tokens + 1, rows, frames], and in float64, which the differences of running sums need.
    is_label = is_token.T[:, :, None] & is_frame
    blanks = (
        blanks.permute(2, 0, 1).double().where(length_mask(lattice.tokens + 1, positions).T[..., None] & is_frame, 0)
    )
    labels = labels.permute(2, 0, 1).double().where(is_label, -torch.inf)
    # The score of staying at a position from frame s to frame t is waited[t] - waited[s].
    waited = F.pad(blanks.cumsum(2), (1, 0)).contiguous()
    taken = int(lattice.one_token_a_frame)  # the frames that a token takes
    leaving, arriving = slice(0, length), slice(taken, length + taken)
    moves = (waited[:-1, :, leaving] + labels[:-1] - waited[1:, :, arriving]).contiguous()

    # The log-probability of reaching a node is ahead + waited, and that of finishing from it is behind - waited.
    ahead, entries = torch.zeros_like(waited), torch.full_like(waited[0], -torch.inf)
    for position in range(1, positions):
        torch.add(ahead[position - 1, :, leaving], moves[position - 1], out=entries[:, arriving])
        ahead[position] = entries.logcumsumexp(1)
    is_last = torch.arange(positions, device=blanks.device)[:, None] == lattice.tokens
    is_end = is_last[:, :, None] & (torch.arange(length + 1, device=blanks.device) == lattice.frames[:, None])
    behind = waited.where(is_end, -torch.inf)
    for position in reversed(range(positions)):
        if position + 1 < positions:
            exits = behind[position, :, leaving]
            torch.maximum(exits, behind[position + 1, :, arriving] + moves[position], out=exits)  # one of them is -inf
        behind[position] = behind[position].flip(1).logcumsumexp(1).flip(1)

    totals = behind[0, :, 0]
    before = ahead[:, :, :-1] - totals[:, None]
    by_blank = (before + behind[:, :, 1:]).exp()
    by_label = F.pad((before[:-1] + moves + behind[1:, :, arriving]).exp(), (0, 0, 0, 0, 0, 1))
    return totals, by_blank.permute(1, 2, 0), by_label.permute(1, 2, 0)
