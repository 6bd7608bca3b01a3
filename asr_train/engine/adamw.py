"""torch's fused AdamW without its Optimizer class, whose import of the compiler takes a third of a start."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from asr_train.engine.base import MOMENTS


class AdamW:
    """Whoever creates it fills `state`, and sets each group's `lr` before a step."""

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, fused: bool
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [group | {"lr": lr} for group in groups]
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self.settings: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": eps, "fused": fused}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            first, second, steps = ([self.state[each][key] for each in weights] for key in (*MOMENTS, "step"))
            settings = self.settings | {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            adamw(
                weights,
                [each.grad for each in weights],
                first,
                second,
                [],
                steps,
                amsgrad=False,
                maximize=False,
                **settings,
            )

    def zero_grad(self) -> None:
        for weight in self.state:
            weight.grad = None
