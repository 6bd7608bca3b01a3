"""The model that a run started from, which its checkpoints do not hold."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asr_train.core.errors import UserError
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.store.weights import LazyTensors, weight_values, weights_hash

_FINGERPRINT_KEY = "start"


class StartingPoint:
    """Gives the run's model as it was before the first step, on a new run and on a resumed one.

    The model is built again from the run's seed and sources, so it takes no memory until it is asked for. The first
    copy fixes the hash, the checkpoints record it, and every later copy must have it. So whatever
    needs the start only after training should `record` it before the first save.
    """

    def __init__(self, build: Callable[[], Recogniser], setting: str | None, fingerprint: dict[str, Any]) -> None:
        """`setting` names the source of the weights, if any. `fingerprint` is that of a resumed run's checkpoint."""
        self._build = build
        self.setting = setting
        self._hash: str | None = fingerprint.get(_FINGERPRINT_KEY, {}).get("weights")

    @property
    def hash(self) -> str:
        self.record()
        return str(self._hash)

    def record(self) -> None:
        """Fixes the hash, if no copy has yet."""
        if self._hash is None:
            self.model()

    @property
    def fingerprint(self) -> dict[str, Any]:
        """What checkpoints record of it. A run that never asks for its start does not pay for the hash."""
        if self._hash is None:
            return {}
        return {_FINGERPRINT_KEY: {"weights": self._hash}}

    def model(self, recorded_hash: str | None = None) -> Recogniser:
        """Builds a new copy, with deferred weights. `recorded_hash` is one that the caller has stored with its work."""
        try:
            with deferring(), torch.random.fork_rng(devices=()), without_logging():
                model = self._build()
        except UserError as error:
            raise UserError(f"Checkpoints do not hold the starting weights: {error} {self._remedy()}") from error
        found = weights_hash(weight_values(model))
        if {self._hash, recorded_hash} - {None, found}:
            raise UserError(f"The starting weights are not the ones that the run began with. {self._remedy()}")
        self._hash = found
        return model

    def weights(self, recorded_hash: str | None = None) -> LazyTensors:
        return weight_values(self.model(recorded_hash))

    def _remedy(self) -> str:
        if self.setting is None:
            return "They are drawn from the seed, so go on with the code and libraries that began the run."
        return (
            f"Put them back, or name their new place with {self.setting}=PATH. "
            "A run that has trained on keeps its former final/ as final.earlier."
        )


@contextmanager
def without_logging() -> Iterator[None]:
    """Silences what building the model logs, which was logged for the run's own copy."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
