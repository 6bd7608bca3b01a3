"""Tries an adapter on test signals, before any real work: does padding leak, and is its loss the model's own?

It runs in fp32 on the host, on the real weights. Only the first blocks of each stack are computed, so that it takes
seconds and little memory whatever the model's size.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.core.errors import counted, some
from asr_train.models.deferred import defer, fetcher, is_deferred, place
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.outputs import Encoded
from asr_train.search.generation import sequence_scores

logger = logging.getLogger(__name__)

_SECONDS = (0.5351, 0.613, 0.8707, 1.3)  # with odd and even numbers of frames, at each usual rate
_BLOCKS_OF_A_CLASS = 2
_TOLERANCE = 1e-3  # of the states' deviation, or of a loss


def try_out(model: Adapter) -> None:
    """Finds `clip_by_clip` and `unused_weights` of the state. Raises ValueError if adapter and model disagree."""
    with torch.no_grad(), torch.random.fork_rng(devices=()), _shortened(model) as idle:
        batch = _with_tokens(probe(*_SECONDS), model)
        if not model.state.clip_by_clip and _padding_leaks(model, batch):
            logger.info("Padding would change what this model's encoder gives, so it gets one clip at a time.")
            model.state = replace(model.state, clip_by_clip=True)
        _require_its_own_loss(model, batch.select([0, 2]))
        with torch.enable_grad():
            (term,) = model.losses(batch.select([0])).values()
        used = idle | _leaves(term.sums)
    unused = [name for name, weight in model.weights().items() if weight.requires_grad and weight not in used]
    if unused:
        logger.info(
            "The loss does not depend on %s, which stay as they are: %s",
            counted(len(unused), "weight"),
            some(unused, 3),
        )
        model.state = replace(model.state, unused_weights=model.state.unused_weights + unused)
        model.freeze_unused()


def _leaves(value: Tensor) -> set[Tensor]:
    """The weights that a backward pass would reach."""
    seen: set[Any] = set()
    waiting = [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _with_tokens(batch: Batch, model: Adapter) -> Batch:
    tokenizer = model.tokenizer
    tokens = list(islice(filter(tokenizer.is_text, reversed(range(len(tokenizer)))), 3))
    rows = tuple(replace(row, tokens=tokens[: 1 + place]) for place, row in enumerate(batch.rows))
    return replace(batch, rows=rows)


def _padding_leaks(model: Adapter, batch: Batch) -> bool:
    clips = model.clips_of(batch)
    together = model.encode_together(clips, batch)
    return not all(_is_same(model.encode_together([clip], batch), together, row) for row, clip in enumerate(clips))


def _is_same(alone: Encoded, together: Encoded, row: int) -> bool:
    frames = int(alone.lengths)
    if frames != together.lengths[row]:
        return False
    one = alone.states[0, :frames]
    other = together.states[row, :frames]
    return bool((one - other).abs().max() <= _TOLERANCE * one.std())


def _require_its_own_loss(model: Adapter, batch: Batch) -> None:
    (head,) = model.named_heads().values()
    encoded = model.encode_batch(batch)
    (term,) = head.losses(encoded, batch).values()
    (counts,) = head.counts(batch).values()
    for row, clip, ours, count in zip(batch.rows, encoded.prompts, term.sums.tolist(), counts.tolist(), strict=True):
        inputs, labels = model.stock_inputs(clip, row.tokens)
        own = model.network(**clip.audio | inputs, labels=labels).loss.item()
        if not any(_is_close(ours, each) for each in (own, own * count)):  # its own may be a sum or a mean
            raise ValueError(f"on a test signal its own loss is {own:.4g}, and ours is {ours / count:.4g} a token")
    if isinstance(head, Autoregressive):
        scores = sequence_scores(head.start_sampling(encoded, batch), [[list(row.tokens)] for row in batch.rows])
        if not all(_is_close(-score, ours) for (score,), ours in zip(scores, term.sums.tolist(), strict=True)):
            raise ValueError("with its cache, its decoder gives other scores than without")


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


@contextmanager
def _shortened(model: Adapter) -> Iterator[set[Tensor]]:
    """Makes the later blocks pass their input on, in evaluation mode. Yields their weights; all others get values."""
    seen: Counter[tuple[str, type]] = Counter()
    stacks = {layer: name.rpartition(".")[0] for name, layer in model.named_modules()}
    idle: set[Tensor] = set()
    last_output: list[Any] = [None]
    with ExitStack() as undo:
        for layer in model.layers:
            seen[stacks[layer], type(layer)] += 1
            if seen[stacks[layer], type(layer)] > _BLOCKS_OF_A_CLASS:
                idle.update(layer.parameters())
                layer.forward = partial(_passing_on, last_output)
            else:
                layer.forward = partial(_noting, last_output, layer.forward)
            undo.callback(delattr, layer, "forward")
        for weight in set(model.parameters()) - idle:
            if is_deferred(weight):
                undo.callback(defer, weight, fetcher(weight))
                place(weight, torch.device("cpu"), torch.float32)
        undo.callback(model.train, model.training)
        model.eval()
        yield idle


def _noting(last_output: list[Any], forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    last_output[0] = forward(*arguments, **keywords)
    return last_output[0]


def _passing_on(last_output: list[Any], *arguments: Any, **keywords: Any) -> Any:
    states = arguments[0] if arguments else keywords["hidden_states"]
    if isinstance(last_output[0], tuple):
        return (states, *last_output[0][1:])
    return states
