"""AdamW, as torch's fused kernel computes it."""

import logging
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from asr_train.optim.base import Group, Optimizer

logger = logging.getLogger(__name__)


class AdamW(Optimizer):
    torch_class: ClassVar[type[torch.optim.AdamW]] = torch.optim.AdamW

    def state_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def create_elementwise(self, groups: list[Group]) -> torch.optim.Optimizer:
        config = self.config
        return self.torch_class(groups, float(config.lr), (config.betas[0], config.betas[1]), config.eps, fused=True)

    def stored_state(self, stored: Mapping[str, Tensor], name: str, state: str) -> Tensor:
        """After Muon, a matrix has no second moment, and one of 0 would make the first updates far too large.

        It is estimated from the momentum: that of noisy gradients has (1 - beta) / (1 + beta) of their mean square.
        """
        if f"{name}.{state}" in stored or f"{name}.exp_avg" not in stored:
            return super().stored_state(stored, name, state)
        logger.debug("The checkpoint has no second moment of %s, so it is estimated from the first.", name)
        momentum = stored[f"{name}.exp_avg"]
        beta = self.config.betas[0]
        return torch.full_like(momentum, momentum.square().mean().item() * (1 + beta) / (1 - beta))
