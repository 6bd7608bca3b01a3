"""Bounds on float32 rounding that come from the arithmetic, and so hold for every CPU's kernels."""

import torch

UNIT = 2.0**-24  # the largest relative error of one rounding in float32


def assert_within_rounding(found, exact, terms):
    """`exact` is a float64 reference. `terms` adds up the lengths of the sums on the longest path to an output.

    A sum of n terms is off by at most n roundings of its terms' size, in whatever order a kernel adds them.
    """
    assert (found.dtype, exact.dtype) == (torch.float32, torch.float64)
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=terms * UNIT * exact.abs().max().item())
