"""Divides clips among micro-batches."""

import numpy as np


def deal(costs: np.ndarray, hands: int) -> list[np.ndarray]:
    """Places in `costs` for each micro-batch: neighbours in cost, with like totals. Some may be empty."""
    order = np.argsort(-costs, kind="stable")
    ends = np.cumsum(costs[order], dtype=np.float64)
    hand_of = (ends - costs[order] / 2) * hands / max(costs.sum(), 1)
    return np.split(order, hand_of.searchsorted(np.arange(1, hands)))


def batches_by_cost(costs: np.ndarray, budget: float) -> list[np.ndarray]:
    """Places in `costs`, longest first, in batches whose padded cost is within the budget."""
    order = np.argsort(-costs, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, int(budget // max(costs[order[start]], 1)))
        batches.append(order[start : start + size])
        start += size
    return batches
