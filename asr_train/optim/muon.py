"""Muon (Jordan et al., 2024): a matrix moves along its momentum with all singular values set near 1.

It moves the matrices in the model's blocks. AdamW moves all other weights.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.errors import UserError
from asr_train.data.sampling.plan import cut
from asr_train.models.contract import Recogniser
from asr_train.models.layers import HiddenConvolution
from asr_train.optim.adamw import AdamW
from asr_train.optim.base import Group, ShardedWeights
from asr_train.optim.config import OptimConfig

_ITERATIONS = 4
_QUINTIC = (3.4445, -4.775, 2.0315)
_MOST_VALUES = 1 << 24  # that a rank holds whole at a time


class _MomentumAndAdamW(torch.optim.AdamW):
    """For Muon's groups it only updates the momentum, which needs no whole matrix."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["muon"] and weights:
                momenta = [self.state[weight]["exp_avg"] for weight in weights]
                private_apis.lerp_all(momenta, [weight.grad for weight in weights], 1 - group["betas"][0])
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups


class Muon(AdamW):
    torch_class = _MomentumAndAdamW

    def __init__(self, config: OptimConfig, model: Recogniser) -> None:
        super().__init__(config, model)
        moved = {id(weight) for block in model.blocks() for weight in _matrices_in(block)}
        weights = model.weights()
        for name, group in self.groups.items():
            group["muon"] = id(weights[name]) in moved
        self.matrices = {name: self.shapes[name] for name, group in self.groups.items() if group["muon"]}
        if not self.matrices:
            raise UserError(
                "optim=muon moves the matrices in the model's blocks, and none is trained. Use optim=adamw."
            )

    def state_names(self, group: Group) -> tuple[str, ...]:
        if group["muon"]:
            return ("exp_avg",)
        return super().state_names(group)

    @torch.no_grad()
    def finish_update(self, weights: ShardedWeights, lr: float) -> None:
        """One rank orthogonalises each matrix, which shares the work and keeps replicas equal to the last bit."""
        for owners in _buckets(self.matrices, weights.ranks.count):
            momenta = weights.exchange.collect({name: weights.part(name, "exp_avg") for name in owners}, owners)
            for name, direction in weights.exchange.distribute(_directions(momenta), owners).items():
                group = self.groups[name]
                weight = weights.part(name)
                rate = lr * group["lr_scale"]
                weight.mul_(1 - rate * group["weight_decay"]).add_(direction.to(weight.device), alpha=-rate)
        weights.refresh(self.matrices)


def _matrices_in(block: nn.Module) -> list[Tensor]:
    kernels = [module.weight for module in block.modules() if isinstance(module, HiddenConvolution)]
    return [*(weight for weight in block.parameters() if weight.ndim == 2), *kernels]


def _directions(momenta: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each matrix's update, scaled to the size of AdamW's, so that one learning rate serves both."""
    directions: dict[str, Tensor] = {}
    for _, group in groupby(momenta, lambda name: momenta[name].shape):
        alike = list(group)
        stacked = torch.stack([momenta[name] for name in alike])
        results = orthogonalised(stacked.flatten(2)).contiguous().view_as(stacked)
        directions |= dict(zip(alike, results, strict=True))
    return directions


def orthogonalised(matrices: Tensor) -> Tensor:
    """[matrices, rows, columns], by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    wide = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide * (0.2 * wide.shape[2] ** 0.5)


def _buckets(shapes: Mapping[str, torch.Size], ranks: int) -> list[dict[str, int]]:
    """Matrices with the rank that orthogonalises each. They are dealt in rounds, so that all ranks have work."""
    names = sorted(shapes, key=lambda name: tuple(shapes[name]))
    rounds = np.maximum.reduceat([shapes[name].numel() for name in names], range(0, len(names), ranks))
    return [
        {name: place % ranks for place, name in enumerate(names[start * ranks : end * ranks])}
        for start, end in cut(rounds, _MOST_VALUES)
    ]
