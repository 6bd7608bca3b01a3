"""Search over CTC scores."""

from itertools import groupby

from torch import Tensor


def greedy(scores: Tensor, frames: Tensor, blank: int) -> list[list[int]]:
    """[rows, frames, classes] -> each row's likeliest path, with repeats merged and blanks removed."""
    paths = zip(scores.argmax(-1).tolist(), frames.tolist(), strict=True)
    return [[token for token, _ in groupby(path[:length]) if token != blank] for path, length in paths]
