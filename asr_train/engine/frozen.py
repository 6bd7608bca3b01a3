"""A teacher or a reference: whole on every rank and outside the engine's wrapper, so it starts no collective."""

from typing import Any

import torch

from asr_train.core.batch import Batch
from asr_train.engine.base import EngineSetup
from asr_train.engine.precision import DTYPES
from asr_train.engine.wrapper import AutocastWrapper, widen_on_use
from asr_train.models.contract import Forward, Recogniser


def freeze(model: Recogniser, setup: EngineSetup, device: torch.device) -> Forward:
    """Computes in the training precision, and stores the weights in that or in `frozen_dtype`."""
    root, stored = AutocastWrapper(model, DTYPES[setup.precision]), DTYPES[setup.config.frozen_dtype or setup.precision]
    if stored != torch.float32:
        widen_on_use(model, root.compute_dtype)
    for weight in model.requires_grad_(False).parameters():
        weight.data = weight.data.to(stored)
    root.to(device).eval()

    @torch.no_grad()
    def forward(compute: Any, batch: Batch) -> Any:
        return root(*AutocastWrapper.arguments(compute, batch, device))

    return forward
