"""Muon (Jordan et al., 2024): a matrix moves along its momentum with all singular values set near 1.

The momentum is AdamW's first moment, kept at a rate of 0. So every engine shards, saves and restores it as it is.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from asr_train.data.plan import cut
from asr_train.engine.ranks import Ranks

_ITERATIONS = 4
_QUINTIC = (3.4445, -4.775, 2.0315)
_MOST_VALUES = 1 << 24  # that a rank holds whole at a time


def directions(
    shapes: Mapping[str, torch.Size], momentum: Callable[[str], Tensor], ranks: Ranks
) -> Iterator[tuple[str, Tensor]]:
    """Each matrix's, scaled to the size of AdamW's, so that one learning rate serves both. All ranks must call it.

    One rank computes each, which shares the work and keeps the replicas equal to the last bit.
    """
    for names in _buckets(shapes):
        momenta = {name: momentum(name).to(ranks.device) for name in names}
        flat = torch.zeros(sum(shapes[name].numel() for name in names), device=ranks.device)
        parts = flat.split([shapes[name].numel() for name in names])
        found = {name: part.view(shapes[name]) for name, part in zip(names, parts, strict=True)}
        for _, group in groupby(names[ranks.rank :: ranks.count], shapes.get):
            alike = list(group)
            results = orthogonalised(torch.stack([momenta[name] for name in alike]))
            torch._foreach_copy_([found[name] for name in alike], results.unbind())
        ranks.sum(flat)
        yield from found.items()


def orthogonalised(matrices: Tensor) -> Tensor:
    """[matrices, rows, columns], by Newton-Schulz iterations."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide, (linear, cubic, quintic) = matrices.mT if tall else matrices, _QUINTIC
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return (wide.mT if tall else wide) * (0.2 * wide.shape[2] ** 0.5)


def _buckets(shapes: Mapping[str, torch.Size]) -> list[list[str]]:
    names = sorted(shapes, key=lambda name: tuple(shapes[name]))
    return [names[start:end] for start, end in cut(np.array([shapes[name].numel() for name in names]), _MOST_VALUES)]
