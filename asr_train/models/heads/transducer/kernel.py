"""A lattice's whole recurrence as one Triton kernel, in which each row has a program and each position a lane."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def in_one_kernel(arcs: Tensor, sums: Tensor, lanes: int) -> None:
    """A `Recurrence` for contiguous tensors. `lanes` is a power of two, and no less than their positions."""
    rows, steps, _, reach, positions = arcs.shape
    with torch.cuda.device_of(arcs):
        sum_steps[(rows,)](arcs, sums, steps, positions, reach, lanes, num_stages=1)


@triton.jit(do_not_specialize=["steps", "positions"])
def sum_steps(
    arcs: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    positions: tl.tensor,
    reach: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, lanes)
    is_inside = places < positions
    width = 1 + positions
    arriving = arcs + row * steps * 2 * reach * positions + places
    origins = sums + row * (reach + steps) * width + places
    for _ in range(steps):
        total = tl.full([lanes], -float("inf"), tl.float64)
        for shift in tl.static_range(2):
            for back in tl.static_range(reach):
                origin = tl.load(origins + back * width + shift, is_inside, 0.0, volatile=True)
                score = origin + tl.load(arriving + (shift * reach + back) * positions, is_inside, 0.0)
                larger = tl.maximum(total, score)
                larger = tl.where(larger == -float("inf"), 0.0, larger)
                total = larger + tl.log(tl.exp(total - larger) + tl.exp(score - larger))
        tl.store(origins + reach * width + 1, total, is_inside)
        tl.debug_barrier()  # the next step reads what the neighbouring lane has written
        arriving += 2 * reach * positions
        origins += width
