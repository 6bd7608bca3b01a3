"""Models and weights that are only read: a teacher, a reference, or a model that decodes. No engine wraps them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.engine.config import QUANTISED, EngineSetup
from asr_train.engine.exchange import equal_span, piece_of
from asr_train.engine.memory import shards_inference
from asr_train.engine.precision import DTYPES
from asr_train.engine.process import unplanned_attention
from asr_train.engine.quantised import quantise
from asr_train.engine.ranks import Gathering, Ranks, around_calls
from asr_train.engine.wrapper import (
    AutocastWrapper,
    Slot,
    choose_kernels,
    move_buffers,
    slots,
    widen_norms,
    widen_on_use,
)
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.deferred import Fetch, fetcher, place


def freeze(model: Recogniser, setup: EngineSetup, ranks: Ranks) -> Forward:
    """A run's second model. It computes in the run's precision, and is stored in that or in `frozen_dtype`."""
    stored = _stored_dtype(setup)
    size = sum(map(torch.numel, model.parameters())) * stored.itemsize
    if setup.config.frozen_dtype not in QUANTISED and shards_inference(setup.config.shard_inference, size, ranks):
        for block in model.blocks():
            values = {slot: fetcher(weight) for slot, weight in slots(block).items()}
            around_calls(block, sharded_stand_ins(values, stored, ranks))
            for module, key in values:
                dimensions = max(getattr(module, key).ndim, 1)  # `widen_on_use` tells norms by this
                setattr(module, key, nn.Parameter(torch.empty([0] * dimensions)))
        return for_inference(model, DTYPES[setup.precision], ranks.device, stored)
    return whole_copy(model, setup, ranks.device)


def whole_copy(model: Recogniser, setup: EngineSetup, device: torch.device) -> Forward:
    """A run's second model, of which this rank holds all."""
    precision = DTYPES[setup.precision]
    kind = setup.config.frozen_dtype
    if kind in QUANTISED:
        quantise(model.requires_grad_(False), kind, precision, device)
    elif kind:
        return for_inference(model, precision, device, DTYPES[kind])
    return for_inference(model, precision, device)


def _stored_dtype(setup: EngineSetup) -> torch.dtype:
    return DTYPES.get(str(setup.config.frozen_dtype), DTYPES[setup.precision])


def for_inference(
    model: Recogniser, precision: torch.dtype, device: torch.device, stored: torch.dtype | None = None
) -> Forward:
    """Places the weights on the device, in the dtype `stored`.

    By default they are in the dtype that they compute in. No call then changes the model, so threads may share it.
    """
    root = AutocastWrapper(model, precision).eval()
    widens_once = stored is None
    stored = stored or precision
    choose_kernels(model, device)
    if stored != torch.float32 and not widens_once:
        widen_on_use(model, precision)
    for name, weight in model.requires_grad_(False).named_parameters():
        place(weight, device, precision if ".lora_" in name else stored)  # peft casts an input to its adapter's dtype
    if widens_once:
        widen_norms(model)
    move_buffers(model, device)
    model.hold_whole_weights()

    @torch.no_grad()
    def forward(compute: Any, batch: Batch) -> Any:
        with unplanned_attention():
            return root(*AutocastWrapper.arguments(compute, batch, device))

    return forward


@contextmanager
def standing_in(values: Mapping[Slot, Tensor]) -> Iterator[None]:
    """The modules compute with these values, in the dtypes of the parameters that they replace."""
    with ExitStack() as stack:
        for (module, key), value in values.items():
            stand_in = nn.Parameter(value.to(getattr(module, key).dtype), requires_grad=False)
            stack.enter_context(private_apis.replaced_parameters(module, {key: stand_in}))
        yield


def sharded_stand_ins(values: Mapping[Slot, Fetch], dtype: torch.dtype, ranks: Ranks) -> Gathering:
    """Keeps this rank's part of each value. The result is `standing_in` with the whole ones, gathered on demand."""
    parts: dict[Slot, tuple[Tensor, torch.Size]] = {}
    for slot, fetch in values.items():
        value = fetch()
        span = equal_span(value.numel(), ranks)
        part = torch.zeros(-(-value.numel() // ranks.count), dtype=dtype, device=ranks.device)
        part[: len(span)] = piece_of(value, span)
        parts[slot] = part, value.shape

    @contextmanager
    def gathered() -> Iterator[dict[Slot, Tensor]]:
        wholes = {}
        for slot, (part, shape) in parts.items():
            padded = part.new_empty(len(part) * ranks.count)
            dist.all_gather_into_tensor(padded, part)
            wholes[slot] = padded[: shape.numel()].view(shape)
        yield wholes

    in_turn = ranks.on_demand.add(gathered, inner=True)
    ranks.on_demand.users += 1

    @contextmanager
    def gathered_and_standing_in() -> Iterator[None]:
        with in_turn() as wholes, standing_in(wholes):
            yield

    return gathered_and_standing_in
