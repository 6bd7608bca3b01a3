"""Sums over all paths through a lattice whose arcs each cross some steps, and pass no position or one.

A path starts at step 0 and position 0, and ends after the last step, at its row's own position.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_NEGLIGIBLE = -80.0  # a log-probability near the end of float32's range
_FEWEST_LANES = 128  # of a kernel, which has one for each position, and is compiled anew for each power of two

# Takes [rows, steps, 2, reach, positions] of the arcs into each node, and fills [rows, reach + steps, 1 + positions]
# with the log-probabilities of reaching the nodes. The arc at [row, step, shift, back, position] leads from
# [row, step + back, position + shift] to [row, step + reach, position + 1].
Recurrence = Callable[[Tensor, Tensor], None]


class Move(NamedTuple):
    steps: int
    positions: int  # 0 or 1


STAY = Move(1, 0)


def sum_over_paths(leaving: Mapping[Move, Tensor], ends: Tensor) -> tuple[Tensor, dict[Move, Tensor]]:
    """Takes [rows, steps, positions] of log-probabilities for each kind of arc, by the node that it leaves.

    Returns [rows] of log-likelihoods, and the probability that a path takes each arc, which is 0 in a row without one.
    """
    rows, steps, positions = leaving[STAY].shape
    reach = max(move.steps for move in leaving)
    # The backward pass is the forward pass of the mirrored lattice, so one recurrence does both, as twice the rows.
    # It is in float64, since a probability comes from the difference of two sums of hundreds of nats.
    arcs = ends.new_full((2 * rows, steps, 2, reach, positions), -torch.inf, dtype=torch.float64)
    for move, scores in leaving.items():
        own = arcs[:, :, 1 - move.positions, reach - move.steps]
        landing = own[:rows, move.steps - 1 :, move.positions :]
        landing.copy_(scores[:, : landing.shape[1], : landing.shape[2]])
        own[rows:] = scores.flip(1, 2)
    sums = arcs.new_full((2 * rows, reach + steps, 1 + positions), -torch.inf)
    starts = torch.cat([torch.zeros_like(ends), positions - 1 - ends])
    sums[:, reach - 1, 1:].scatter_(1, starts[:, None], 0)
    lanes = max(1 << (positions - 1).bit_length(), _FEWEST_LANES)
    recurrence_for(arcs.device, reach, lanes)(arcs, sums)

    behind = sums[rows:].flip(1, 2)  # the log-probability of finishing from each node
    totals = behind[:, 0, 0]
    ahead = sums[:rows, reach - 1 : -1, 1:] - totals.where(totals > -torch.inf, 0)[:, None, None]
    taken = {}
    for move, scores in leaving.items():
        after = behind.narrow(1, move.steps, steps).narrow(2, move.positions, positions)
        taken[move] = _probabilities((ahead + after).to(scores.dtype).add_(scores))
    return totals, taken


def step_by_step(arcs: Tensor, sums: Tensor) -> None:
    """The `Recurrence` as a loop."""
    _, _, _, reach, positions = arcs.shape
    origins = sums[:, :-1].unfold(1, reach, 1).unfold(2, positions, 1)
    if reach == 1:
        origins = origins.squeeze(3)
        arcs = arcs.squeeze(3)
    for origin, arc, reached in zip(origins.unbind(1), arcs.unbind(1), sums[:, reach:, 1:].unbind(1), strict=True):
        arriving = origin + arc
        if reach == 1:
            torch.logaddexp(*arriving.unbind(1), out=reached)
        else:
            reached.copy_(arriving.logsumexp((1, 2)))


@cache
def recurrence_for(device: torch.device, reach: int, lanes: int) -> Recurrence:
    """One kernel on a GPU, if Triton works there and agrees with the loop."""
    if device.type != "cuda":
        return step_by_step
    try:
        from asr_train.models.heads.transducer.kernel import in_one_kernel

        kernel = partial(in_one_kernel, lanes=lanes)
        torch.testing.assert_close(_trial(kernel, device, reach, lanes), _trial(step_by_step, device, reach, lanes))
    except Exception as error:  # Triton has many kinds of its own, as for a machine without a C compiler
        cause = str(error).strip().partition("\n")[0]
        logger.warning("The transducer's loss will be slower, since its Triton kernel does not work here: %s", cause)
        return step_by_step
    return kernel


def _trial(recurrence: Recurrence, device: torch.device, reach: int, positions: int) -> Tensor:
    """The sums of a fixed lattice, in which paths start at every position."""
    steps = 40
    draw = torch.Generator().manual_seed(0)
    arcs = torch.randn((2, steps, 2, reach, positions), dtype=torch.float64, generator=draw)
    sums = torch.full((2, reach + steps, 1 + positions), -torch.inf, dtype=torch.float64)
    sums[:, reach - 1, 1:] = 0
    sums = sums.to(device)
    recurrence(arcs.to(device), sums)
    return sums


def _probabilities(logs: Tensor) -> Tensor:
    """The exponentials, with 0 for the smallest. Most would underflow, and then a CPU's `exp` is ten times slower."""
    return logs.clamp_min(_NEGLIGIBLE).exp_().mul_(logs > _NEGLIGIBLE)
