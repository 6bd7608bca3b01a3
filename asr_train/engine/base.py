"""What every engine offers to the step and to checkpoints."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.prefixes import matching, most_specific
from asr_train.engine import muon
from asr_train.engine.config import DtypeName, EngineConfig
from asr_train.engine.precision import DTYPE_NAMES, DTYPES, LossScaler
from asr_train.engine.ranks import Ranks
from asr_train.engine.root import Root, adapt_blocks, widen_on_use
from asr_train.models.contract import Recogniser

T = TypeVar("T")

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class EngineSetup:
    config: EngineConfig
    precision: DtypeName
    grad_clip: float
    accumulation: int | str
    schedule: str = "constant"
    warmup_steps: int = 0
    max_steps: int | None = None


class Update(NamedTuple):
    grad_norm: float  # before clipping; not finite if the step was skipped
    loss_scale: float | None
    scale_can_fall: bool

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class Engine(ABC):
    """Takes a model with its fp32 weights loaded, and owns it and its optimizer from then on."""

    name: str
    can_redo_step = False  # whether a forward or backward pass that raised leaves the engine usable
    accelerator: Accelerator
    wrapped: Any
    optimizer: Any

    def __init__(self, model: Recogniser, setup: EngineSetup, ranks: Ranks) -> None:
        self.model, self.setup, self.ranks = model, setup, ranks
        self.scaler = LossScaler(setup.config.loss_scale) if setup.precision == "fp16" else None
        self.shapes = {name: weight.shape for name, weight in model.weights().items()}
        self.trainable = [name for name, weight in model.weights().items() if weight.requires_grad]
        if not self.trainable:
            raise UserError("model.freeze leaves nothing to train. Remove a prefix from it.")
        self._muon_groups: dict[str, dict[str, Any]] = {}  # the settings of each matrix that Muon moves
        self.updates = 0  # steps that were applied, which is what AdamW counts
        self.root = Root(model, DTYPES[setup.precision])
        adapt_blocks(model, setup.config)
        weights_dtype, frozen_dtype = self._storage_dtypes()
        if {weights_dtype, frozen_dtype} != {torch.float32}:
            widen_on_use(model, self.root.compute_dtype)
        for weight in model.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(frozen_dtype)
        own_hooks = {key for hooks in self._hook_tables() for key in hooks}
        self._wrap(weights_dtype)
        self._engine_hooks = {key for hooks in self._hook_tables() for key in hooks} - own_hooks
        self.weights = model.weights()

    def describe(self) -> str:
        weights_dtype, frozen_dtype = (DTYPE_NAMES[dtype] for dtype in self._storage_dtypes())
        parts = ["fp32" if self.setup.precision == "fp32" else f"{self.setup.precision} autocast"]
        parts += [f"loss scale {self.scale:g}"] if self.scaler else []
        parts.append(f"{weights_dtype} weights" + ("" if weights_dtype == "fp32" else " with fp32 masters"))
        if any(not weight.requires_grad for weight in self.model.parameters()):
            parts.append(f"{frozen_dtype} frozen weights")
        return ", ".join(parts)

    @property
    def scale(self) -> float:
        return self.scaler.state.scale if self.scaler else 1.0

    def forward(self, compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T:
        return self.wrapped(*Root.arguments(compute, batch, self.ranks.device))

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the step's loss: gradients are summed over ranks."""
        # Every engine averages over ranks. The second factor is 1, or NaN if the loss is not finite: that reaches
        # the gradient norm, on which all ranks then agree to skip.
        self._backward(loss * (self.ranks.count + 0 * loss.detach()))

    def update(self, lr: float, step: int = 1) -> Update:
        """Unscales, clips and steps, unless the gradient is not finite. Clears the gradient either way."""
        for group in self.optimizer.param_groups:
            group["lr"] = _rate(group, lr, step) * (not group["muon"])
        scaler = self.scaler
        update = Update(self._update(), self.scale if scaler else None, scaler is not None and scaler.can_fall)
        self.updates += update.applied
        if update.applied and self._muon_groups:
            self._move_matrices(lr, step)
        if scaler:
            scaler.update(overflowed=not update.applied)
        return update

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yields a `forward` over whole weights, which ranks may call any number of times, each on its own."""

        def forward(compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T:
            return self.root.forward(*Root.arguments(compute, batch, self.ranks.device))

        was_training = self.model.training
        with torch.no_grad(), self._unsharded():
            # The engine's hooks would start collectives, or shard the weights again.
            hidden = [(hooks, hooks.copy()) for hooks in self._hook_tables()]
            for hooks, _ in hidden:
                for key in hooks.keys() & self._engine_hooks:
                    del hooks[key]
            self.model.eval()
            try:
                yield forward
            finally:
                self.model.train(was_training)
                for hooks, original in hidden:
                    in_order = original | hooks  # the model may have added some of its own
                    hooks.clear()
                    hooks.update(in_order)

    def restore_optimizer(self, stored: Mapping[str, Tensor], updates: int) -> None:
        """Reads one tensor at a time, and keeps this rank's part of it."""
        self.updates = updates
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
        for name in self.trainable:
            for moment in MOMENTS:
                self._set_moment(name, moment, stored[f"{name}.{moment}"])

    def _new_optimizer(self, parameters: Mapping[str, Tensor], kind: Any = torch.optim.AdamW) -> Any:
        """Weight decay leaves biases and norms alone."""
        config = self.setup.config.optim
        matching(self.trainable, config.lr_scales, "optim.lr_scales")
        in_blocks = {id(weight) for block in self.model.blocks() for weight in block.parameters()}
        weights = self.model.weights()
        grouped: dict[tuple[float, ...], list[str]] = {}
        for name in self.trainable:
            decay = config.weight_decay if len(self.shapes[name]) > 1 else 0.0
            settings = (
                decay,
                most_specific(name, config.lr_scales, 1.0),
                most_specific(name, self.model.thaw_steps(), 0),
                config.name == "muon" and len(self.shapes[name]) == 2 and id(weights[name]) in in_blocks,
            )
            grouped.setdefault(settings, []).append(name)
        groups = []
        for values, names in grouped.items():
            group = dict(zip(("weight_decay", "lr_scale", "thaw_step", "muon"), values, strict=True))
            self._muon_groups |= dict.fromkeys(names, group) if group["muon"] else {}
            groups.append({"params": [parameters[name] for name in names], **group})
        if config.name == "muon" and not self._muon_groups:
            raise UserError(
                "optim=muon moves the matrices in the model's blocks, and none is trained. Use optim=adamw."
            )
        return kind(groups, config.lr, (config.betas[0], config.betas[1]), config.eps, fused=True)

    @torch.no_grad()
    def _move_matrices(self, lr: float, step: int) -> None:
        shapes = {name: self.shapes[name] for name in self._muon_groups}
        for name, direction in muon.directions(shapes, lambda name: self.gather(name, "exp_avg"), self.ranks):
            group, weight = self._muon_groups[name], self.gather(name)
            rate = _rate(group, lr, step)
            weight.mul_(1 - rate * group["weight_decay"]).add_(direction.to(weight.device), alpha=-rate)
            self._set_weight(name, weight)

    def _create_optimizer_state(self, parameters: Iterable[Tensor]) -> None:
        """At once, not in the first step: a restore then has somewhere to write, and a memory probe sees it."""
        for parameter in parameters:
            moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def _unscale_and_clip(self, parameters: Iterable[Tensor]) -> float:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self.scale != 1:
            torch._foreach_mul_(gradients, 1 / self.scale)
        norm = self._whole(nn.utils.get_total_norm(gradients)).item()
        if 0 < self.setup.grad_clip < norm + 1e-6:
            torch._foreach_mul_(gradients, self.setup.grad_clip / (norm + 1e-6))
        return float(norm)

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _hook_tables(self) -> list[Any]:
        return [table for module in self.root.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]

    @abstractmethod
    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward pass."""

    @abstractmethod
    def gather(self, name: str, moment: str | None = None) -> Tensor:
        """A whole weight (its fp32 master where there is one), or one of its moments. All ranks must call it."""

    @abstractmethod
    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the trainable and of the frozen weights that the forward pass uses."""

    @abstractmethod
    def _wrap(self, weights_dtype: torch.dtype) -> None:
        """Sets `accelerator`, `wrapped` and `optimizer`."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _update(self) -> float: ...

    @abstractmethod
    def _unsharded(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _set_moment(self, name: str, moment: str, value: Tensor) -> None: ...

    @abstractmethod
    def _set_weight(self, name: str, value: Tensor) -> None:
        """From a whole fp32 value: the master, and the copy that the forward pass uses."""


def _rate(group: Mapping[str, Any], lr: float, step: int) -> float:
    return float(lr * group["lr_scale"] * (step > group["thaw_step"]))
