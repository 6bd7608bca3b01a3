"""Divides clips among micro-batches, and blocks of remote audio among nodes."""

import heapq
from collections.abc import Sequence

import numpy as np

from asr_train.data.sampling.requests import Topology

NOBODY = -1  # the owner of a block that no node keeps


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


class Owners:
    """Gives each node its own blocks of remote audio, so that it fetches its share of the corpus and not all of it.

    The plan stays as it is. Only the division of a step among its micro-batches follows who holds which block.
    """

    def __init__(self, blocks: np.ndarray, samples: np.ndarray, nodes: Sequence[int]) -> None:
        """The arrays are [draws of an epoch]. As a block first appears, it goes to the node that has least so far."""
        self.blocks, firsts, block_of_draw, uses = np.unique(
            blocks, return_index=True, return_inverse=True, return_counts=True
        )
        sizes = np.bincount(block_of_draw, samples)
        ranks_of_node = np.bincount(nodes).tolist()
        self.nodes = np.full(len(self.blocks), NOBODY)
        shared = np.flatnonzero((self.blocks != 0) & (uses > 1))
        loads = [(0.0, node) for node in range(len(ranks_of_node))]
        for block in shared[np.argsort(firsts[shared])].tolist():
            load, node = loads[0]
            self.nodes[block] = node
            heapq.heapreplace(loads, (load + sizes[block] / ranks_of_node[node], node))

    def of(self, blocks: np.ndarray) -> np.ndarray:
        """The node that owns each block."""
        places = self.blocks.searchsorted(blocks).clip(max=len(self.blocks) - 1)
        return np.where(self.blocks[places] == blocks, self.nodes[places], NOBODY)

    def partition(self, costs: np.ndarray, blocks: np.ndarray, topology: Topology) -> list[np.ndarray]:
        """The clips of each micro-batch, as from `partition`, but on the nodes that own their blocks.

        A clip leaves its block's node only if that is full and the clip can be fetched alone.
        """
        node_of_part = np.array(topology.nodes * topology.accumulation)
        owners = self.of(blocks)
        nodes = np.where(blocks < 0, owners, NOBODY)
        room = costs.sum() * np.bincount(node_of_part) / len(node_of_part)
        room -= np.bincount(nodes[nodes != NOBODY], costs[nodes != NOBODY], len(room))
        free = [clip for clip in np.argsort(-costs, kind="stable").tolist() if nodes[clip] == NOBODY]
        for clip in free:
            if owners[clip] != NOBODY and room[owners[clip]] >= costs[clip] / 2:
                nodes[clip] = owners[clip]
                room[owners[clip]] -= costs[clip]
        for clip in free:
            if nodes[clip] == NOBODY:
                nodes[clip] = room.argmax()
                room[nodes[clip]] -= costs[clip]
        parts: dict[int, np.ndarray] = {}
        for node in range(len(room)):
            clips = np.flatnonzero(nodes == node)
            numbers = np.flatnonzero(node_of_part == node).tolist()
            for number, places in zip(numbers, partition(costs[clips], len(numbers)), strict=True):
                parts[number] = clips[places]
        return [parts[number] for number in range(len(node_of_part))]
