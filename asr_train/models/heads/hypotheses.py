"""Lets all hypotheses of a clip attend to one copy of its keys and values."""

from collections import Counter

import torch
from torch import Tensor


class HypothesesByRow:
    """Cross-attention treats each query on its own, so a row's hypotheses can pass for positions of one sequence.

    The keys and values are then never reordered. For a large model and a batch they are many gigabytes.
    """

    def __init__(self, rows: int) -> None:
        self.owners = list(range(rows))  # each hypothesis's row
        self.shape = rows, 1  # the rows, and the most hypotheses that one has
        self.places: Tensor | None = None  # of the hypotheses in that grid; None while they fill it in order

    def follow(self, parents: Tensor) -> slice:
        """After a step of the search. Returns the rows that the caller must narrow to: those around them have ended."""
        owners = [self.owners[parent] for parent in parents.tolist()]
        first = min(owners)
        self.owners = [owner - first for owner in owners]
        self.shape = rows, width = max(self.owners) + 1, max(Counter(owners).values())
        taken = [0] * rows
        places = []
        for owner in self.owners:
            places.append(owner * width + taken[owner])
            taken[owner] += 1
        self.places = None if places == list(range(rows * width)) else torch.tensor(places, device=parents.device)
        return slice(first, first + rows)

    def together(self, states: Tensor) -> Tensor:
        """[hypotheses, positions, width] -> [rows, hypotheses of a row * positions, width]"""
        rows, width = self.shape
        if self.places is not None:
            states = states.new_zeros(rows * width, *states.shape[1:]).index_copy_(0, self.places, states)
        return states.reshape(rows, -1, states.shape[2])

    def apart(self, states: Tensor) -> Tensor:
        """The reverse of `together`."""
        rows, width = self.shape
        states = states.reshape(rows * width, -1, states.shape[2])
        if self.places is None:
            return states
        return states[self.places]
