"""Gives each node its own blocks of remote audio, so that it fetches its share of the corpus and not all of it.

The plan stays as it is. Only the division of a step among its micro-batches follows who holds which block.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from asr_train.data.sampling.partition import partition
from asr_train.data.sampling.requests import Topology

NOBODY = -1


class Owners:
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
        places = self.blocks.searchsorted(blocks).clip(max=len(self.blocks) - 1)
        return np.where(self.blocks[places] == blocks, self.nodes[places], NOBODY)

    def partition(self, costs: np.ndarray, blocks: np.ndarray, topology: Topology) -> list[np.ndarray]:
        """As `partition`. A clip leaves its block's node only if that is full and the clip can be fetched alone."""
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
            parts |= dict(zip(numbers, (clips[each] for each in partition(costs[clips], len(numbers))), strict=True))
        return [parts[number] for number in range(len(node_of_part))]
