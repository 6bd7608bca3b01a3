"""Bounds on rounding that come from the arithmetic, and so hold for every CPU's kernels."""

import torch

UNIT = 2.0**-24  # the largest relative error of one rounding in float32
# The sums on the longest path through one of the tests' small models: a window of 400 samples, 257 frequencies,
# and two blocks and a head, whose two dozen sums have at most 64 terms each.
SMALL_MODEL = 400 + 257 + 24 * 64


def assert_within_rounding(found, exact, terms):
    """`exact` is a float64 reference. `terms` adds up the lengths of the sums on the longest path to an output.

    A sum of n terms is off by at most n roundings of its terms' size, in whatever order a kernel adds them.
    Half-precision kernels add in float32, and round only their few inputs and outputs to half.
    """
    assert exact.dtype == torch.float64
    relative = terms * UNIT + (4 * torch.finfo(found.dtype).eps if found.dtype != torch.float32 else 0)
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=relative * exact.abs().max().item())


def assert_equal_but_for_rounding(one, other, terms=SMALL_MODEL):
    """For two float32 computations of one value, each of which may be off by the whole bound."""
    assert_within_rounding(one.detach(), other.detach().double(), 2 * terms)
