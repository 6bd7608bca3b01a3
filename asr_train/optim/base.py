"""What an engine asks of an optimizer.

An update has two parts. The elementwise part is a torch optimizer, which an engine may run on flat shards of the
weights. What needs a whole weight, as Muon's orthogonalisation does, comes afterwards in `finish_update`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from asr_train.core.prefixes import matching, most_specific
from asr_train.core.user_code import import_named
from asr_train.models.contract import Recogniser
from asr_train.optim.config import OPTIMIZERS, OptimConfig

Group = dict[str, Any]  # the settings of one of torch's parameter groups


class ShardedWeights(Protocol):
    """An engine's weights and optimizer state, of which a rank may hold a part. `Engine` describes the methods."""

    ranks: Any
    exchange: Any

    def part(self, name: str, state: str | None = None) -> Tensor: ...

    def refresh(self, names: Collection[str]) -> None: ...


class Optimizer(ABC):
    elementwise: torch.optim.Optimizer  # exists after `bind`

    def __init__(self, config: OptimConfig, model: Recogniser) -> None:
        """Is given the model before an engine has sharded it."""
        self.config = config
        self.updates = 0  # steps that were applied
        trained = {name: weight for name, weight in model.weights().items() if weight.requires_grad}
        matching(trained, config.lr_scales, "optim.lr_scales")
        self.shapes = {name: weight.shape for name, weight in trained.items()}
        self.groups: dict[str, Group] = {  # by weight
            name: {
                "weight_decay": config.weight_decay if weight.ndim > 1 and model.decays(name) else 0.0,
                "lr_scale": most_specific(name, config.lr_scales, model.lr_scale(name)),
            }
            for name, weight in trained.items()
        }

    @abstractmethod
    def state_names(self, group: Group) -> tuple[str, ...]:
        """The tensors that it keeps for each weight of the group. Each has its weight's shape, and starts at 0."""

    @abstractmethod
    def create_elementwise(self, groups: list[Group]) -> torch.optim.Optimizer: ...

    def finish_update(self, weights: ShardedWeights, lr: float) -> None:  # noqa: B027
        """Follows each step of the elementwise part."""

    def stored_state(self, stored: Mapping[str, Tensor], name: str, state: str) -> Tensor:
        """From a checkpoint, which another optimizer may have written. What that one did not keep starts at 0."""
        key = f"{name}.{state}"
        if key in stored:
            return stored[key]
        return torch.zeros(self.shapes[name])

    def bind(self, parameters: Mapping[str, Tensor]) -> torch.optim.Optimizer:
        """`parameters` has the tensors that the engine wants updated, by the names of their weights."""
        merged: dict[Hashable, Group] = {}
        for name, group in self.groups.items():
            merged.setdefault(tuple(group.items()), group | {"params": []})["params"].append(parameters[name])
        self.elementwise = self.create_elementwise(list(merged.values()))
        return self.elementwise

    def create_state(self, group: Group, parameter: Tensor) -> None:
        """At once, not in the first step: a restore then has somewhere to write, and a memory probe sees it."""
        tensors = {state: torch.zeros_like(parameter) for state in self.state_names(group)}
        self.elementwise.state[parameter] = {"step": torch.zeros((), device=parameter.device), **tensors}

    def set_rate(self, lr: float) -> None:
        for group in self.elementwise.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for each in self.elementwise.state.values():
            each["step"].fill_(self.updates)


def create_optimizer(config: OptimConfig, model: Recogniser) -> Optimizer:
    return import_named(OPTIMIZERS[config.name], "optim.name")(config, model)
