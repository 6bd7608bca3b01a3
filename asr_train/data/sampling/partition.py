"""Divides clips among micro-batches."""

import numpy as np


def partition(costs: np.ndarray, parts: int) -> list[np.ndarray]:
    """Indices into `costs` for each micro-batch. Each gets clips of similar cost, and all get similar totals.

    A micro-batch is empty if there are too few clips.
    """
    order = np.argsort(-costs, kind="stable")
    midpoints = np.cumsum(costs[order], dtype=np.float64) - costs[order] / 2
    part_of_clip = midpoints * parts / max(costs.sum(), 1)
    return np.split(order, part_of_clip.searchsorted(np.arange(1, parts)))


def batches_by_cost(costs: np.ndarray, budget: float) -> list[np.ndarray]:
    """Indices into `costs`, longest first, in batches whose cost with padding is within the budget."""
    order = np.argsort(-costs, kind="stable")
    batches = []
    start = 0
    while start < len(order):
        size = max(1, int(budget // max(costs[order[start]], 1)))
        batches.append(order[start : start + size])
        start += size
    return batches
