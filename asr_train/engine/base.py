"""What every engine offers to the step and to checkpoints."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.engine.config import EngineSetup
from asr_train.engine.exchange import Exchange, piece_of
from asr_train.engine.memory import shards_inference
from asr_train.engine.precision import DTYPE_NAMES, DTYPES, LossScaler
from asr_train.engine.ranks import Gathering, Ranks, around_calls
from asr_train.engine.wrapper import AutocastWrapper, adapt_blocks, choose_kernels, widen_on_use
from asr_train.models.contract import Recogniser
from asr_train.optim.base import create_optimizer

T = TypeVar("T")


class Update(NamedTuple):
    grad_norm: float  # before clipping; not finite if the step was skipped
    loss_scale: float | None
    scale_can_fall: bool

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class Engine(ABC):
    """Takes a model whose weights are in fp32 or deferred, and owns it and its optimizer from then on."""

    name: str
    can_redo_step = False  # whether a forward or backward pass that raised leaves the engine usable
    shards_weights = False
    accelerator: Accelerator
    wrapped: Any
    weights: dict[str, Any]

    def __init__(self, model: Recogniser, setup: EngineSetup, ranks: Ranks) -> None:
        self.model = model
        self.setup = setup
        self.ranks = ranks
        self.scaler = LossScaler(setup.config.loss_scale) if setup.precision == "fp16" else None
        self.shapes = {name: weight.shape for name, weight in model.weights().items()}
        self.trainable = [name for name, weight in model.weights().items() if weight.requires_grad]
        if not self.trainable:
            raise UserError("model.freeze leaves nothing to train. Remove a prefix from it.")
        self.optimizer = create_optimizer(setup.config.optim, model)
        self.root = AutocastWrapper(model, DTYPES[setup.precision])
        choose_kernels(model, ranks.device)
        adapt_blocks(self.root, setup.config)
        weights_dtype, frozen_dtype = self._storage_dtypes()
        if {weights_dtype, frozen_dtype} != {torch.float32}:
            widen_on_use(model, self.root.compute_dtype)
        in_blocks = [sum(map(torch.numel, block.parameters())) for block in model.blocks()]
        size = sum(map(torch.numel, model.parameters()))
        # What a sharding engine holds whole at once: the weights outside the blocks, a block, and the next one.
        self._whole_bytes = (size - sum(in_blocks) + 2 * max(in_blocks, default=0)) * weights_dtype.itemsize
        own_hooks = {key for hooks in self._hook_tables() for key in hooks}
        self._wrap(weights_dtype, frozen_dtype)
        self._engine_hooks = {key for hooks in self._hook_tables() for key in hooks} - own_hooks
        self.exchange = Exchange(ranks, self.shapes, {name: self.span(name) for name in self.shapes})
        self._gathered_on_demand: dict[nn.Module, Gathering] = {}
        if self.shards_weights and shards_inference(setup.config.shard_inference, size * weights_dtype.itemsize, ranks):
            for block in model.blocks():
                self._gathered_on_demand[block] = ranks.on_demand.add(partial(self._unsharded, [block]))

    def describe(self) -> str:
        weights_dtype = DTYPE_NAMES[self._storage_dtypes()[0]]
        parts = ["fp32"]
        if self.setup.precision != "fp32":
            parts = [f"{self.setup.precision} autocast"]
        if self.scaler:
            parts.append(f"loss scale {self.scale:g}")
        if weights_dtype == "fp32":
            parts.append("fp32 weights")
        else:
            parts.append(f"{weights_dtype} weights with fp32 masters")
        frozen = Counter[str]()
        for weight in self.model.parameters():
            if not weight.requires_grad:
                frozen[self.setup.config.frozen_dtype or DTYPE_NAMES[weight.dtype]] += weight.numel()
        if frozen:
            parts.append(f"{max(frozen, key=frozen.__getitem__)} frozen weights")
        return ", ".join(parts)

    @property
    def scale(self) -> float:
        if self.scaler:
            return self.scaler.state.scale
        return 1.0

    def forward(self, compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T:
        return self.wrapped(*AutocastWrapper.arguments(compute, batch, self.ranks.device))

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the step's loss: gradients are summed over ranks."""
        # Every engine averages over ranks. The second factor is 1, or NaN if the loss is not finite: that reaches
        # the gradient norm, on which all ranks then agree to skip.
        self._backward(loss * (self.ranks.count + 0 * loss.detach()))

    def update(self, lr: float) -> Update:
        """Unscales, clips and steps, unless the gradient is not finite. Clears the gradient either way."""
        self.optimizer.set_rate(lr)
        scaler = self.scaler
        norm = self._update()
        if scaler:
            update = Update(norm, self.scale, scaler.can_fall)
        else:
            update = Update(norm, None, False)
        if update.applied:
            self.optimizer.updates += 1
            self.optimizer.finish_update(self, lr)
        if scaler:
            scaler.update(overflowed=not update.applied)
        return update

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yields a `forward` without gradients, which ranks may call any number of times, each on its own."""

        def forward(compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T:
            return self.root.forward(*AutocastWrapper.arguments(compute, batch, self.ranks.device))

        on_demand = self.ranks.on_demand
        sharded = self._gathered_on_demand
        whole: list[nn.Module] = [self.root] if sharded else [self.root, *self.model.blocks()]
        with torch.no_grad(), self._unsharded(whole), self._without_engine_hooks(), ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            stack.callback(setattr, self.root, "in_step", True)
            stack.callback(setattr, on_demand, "users", on_demand.users)
            self.model.eval()
            self.root.in_step = False
            on_demand.users += bool(sharded)
            for block, gathering in sharded.items():
                stack.enter_context(around_calls(block, gathering))
            yield forward
            on_demand.help_the_others()

    def set_part(self, name: str, value: Tensor, state: str | None = None) -> None:
        """From a whole value, of which only this rank's part is read. For a weight, `refresh` must follow."""
        self.part(name, state).copy_(piece_of(value, self.span(name)))

    def gradient_bytes(self) -> int:
        """What a backward pass takes on this rank's device, apart from activations."""
        parts = [self.part(name) for name in self.trainable]
        own = sum(part.nbytes for part in parts if part.device.type == self.ranks.device.type)
        return own + 3 * self._whole_bytes * self.shards_weights  # weights, gradients, and a copy that is sent

    @contextmanager
    def _without_engine_hooks(self) -> Iterator[None]:
        """They would start collectives, or shard the weights again."""
        hidden = [(hooks, hooks.copy()) for hooks in self._hook_tables()]
        for hooks, _ in hidden:
            for key in hooks.keys() & self._engine_hooks:
                del hooks[key]
        try:
            yield
        finally:
            for hooks, original in hidden:
                in_order = original | hooks  # the model may have added some of its own
                hooks.clear()
                hooks.update(in_order)

    def _create_optimizer_state(self) -> None:
        for group in self.optimizer.elementwise.param_groups:
            for parameter in group["params"]:
                self.optimizer.create_state(group, parameter)

    def _unscale_and_clip(self, parameters: Iterable[Tensor]) -> float:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self.scale != 1:
            private_apis.multiply_all(gradients, 1 / self.scale)
        norm = self._whole(nn.utils.get_total_norm(gradients)).item()
        if 0 < self.setup.grad_clip < norm + 1e-6:
            private_apis.multiply_all(gradients, self.setup.grad_clip / (norm + 1e-6))
        return float(norm)

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _hook_tables(self) -> list[Any]:
        return [table for module in self.root.modules() for table in private_apis.forward_hook_tables(module)]

    @abstractmethod
    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward pass."""

    @abstractmethod
    def span(self, name: str) -> range:
        """The places in the flattened weight that this rank holds."""

    @abstractmethod
    def part(self, name: str, state: str | None = None) -> Tensor:
        """A flat view of that span of a weight (its fp32 master, if any), or of one of its optimizer states."""

    @abstractmethod
    def refresh(self, names: Collection[str]) -> None:
        """After their masters were changed: updates the copies that the forward pass uses. All ranks must call it."""

    @abstractmethod
    def _storage_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the trainable and of the frozen weights that the forward pass uses."""

    @abstractmethod
    def _wrap(self, weights_dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
        """Places the weights, sets `weights`, `accelerator` and `wrapped`, and binds the optimizer."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _update(self) -> float: ...

    @abstractmethod
    def _unsharded(self, units: list[nn.Module]) -> AbstractContextManager[Any]:
        """Holds their weights whole. A unit is a block, or the root, which has all weights outside the blocks."""
