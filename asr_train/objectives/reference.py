"""The reference of DPO and GRPO, where it is the model as it started."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.models.contract import Forward, Recogniser

# Takes the trained model's forward, from `Engine.evaluating`, and gives the reference's.
Reference = Callable[[Forward], Forward]


class StartingWeights:
    """Runs the trained model with the starting values in place of its trainable weights.

    Frozen weights are not copied. With new LoRA adapters, which start at zero, this is the model with its adapters off.
    """

    def __init__(self, model: Recogniser, start: Mapping[str, Tensor]) -> None:
        """Before an engine has changed the model. `start` has its weights by plain name."""
        names = {id(weight): name for name, weight in model.weights().items() if weight.requires_grad}
        self.values = {name: start[name].detach().clone() for name in names.values()}
        self.places: list[tuple[Any, str, str]] = [
            (module, key, names[id(weight)])
            for module in model.modules()
            for key, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if id(weight) in names
        ]

    def __call__(self, forward: Forward) -> Forward:
        def as_started(compute: Any, batch: Batch) -> Any:
            with self._swapped():
                return forward(compute, batch)

        return as_started

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, key, name in self.places:
                # Moved to the device and dtype that the engine computes with, once.
                trained = getattr(module, key)
                self.values[name] = self.values[name].to(trained.device, trained.dtype)
                start = nn.Parameter(self.values[name], requires_grad=False)
                stack.enter_context(private_apis.replaced_parameters(module, {key: start}))
            yield
