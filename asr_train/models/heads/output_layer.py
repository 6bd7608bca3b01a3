"""A decoder's cross-entropy, computed at the real positions alone and without ever holding all of their logits."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr_train.core.batch import Batch
from asr_train.models.cpu_products import linear
from asr_train.models.outputs import Predictions, Term

_LOGITS_ON_A_CPU = 1 << 23  # at a time
_LOGITS_ON_A_GPU = 1 << 26
_NEVER = -1e4  # as a logit; fp16 holds it

# Takes [positions, classes] of logits and their place among all positions, and gives [positions] of losses.
_Losses = Callable[[Tensor, slice], Tensor]


class Excluded(NamedTuple):
    """Classes that do not compete with some targets."""

    classes: range
    at: Sequence[Sequence[bool]]  # for each target of each row

    def applied(self, logits: Tensor, applies: Tensor) -> Tensor:
        """`applies` has a flag for each row of [..., classes]."""
        classes = torch.arange(logits.shape[-1], device=logits.device)
        is_listed = (classes >= self.classes.start) & (classes < self.classes.stop)
        return logits.masked_fill(applies.bool()[..., None] & is_listed, _NEVER)


def accept_losses(layer: nn.Module) -> None:
    """Prepares a linear layer for `token_term`. It is called once, when the model is built."""
    layer.forward = MethodType(_alone_or_within, layer)


def token_term(
    layer: nn.Module,
    states: Tensor,
    targets: Sequence[Sequence[int]],
    batch: Batch,
    smoothing: float = 0.0,
    excluded: Excluded | None = None,
) -> Term:
    """The cross-entropy of each row's targets, which start at position 0 of [rows, positions, width] of states."""
    if batch.needs_predictions:
        logits = layer(states)
        if excluded:
            logits = excluded.applied(logits, batch.padded(excluded.at, False))
        return term_of_logits(logits, targets, batch, smoothing)

    rows, positions, _ = states.shape
    real = [row * positions + place for row, own in enumerate(targets) for place in range(len(own))]
    columns = [real, [token for own in targets for token in own]]
    if excluded:
        columns.append([flag for own in excluded.at for flag in own])
    places, tokens, *flags = batch.padded(columns, 0)

    def losses_of(logits: Tensor, chunk: slice) -> Tensor:
        if excluded:
            logits = excluded.applied(logits, flags[0][chunk])
        return F.cross_entropy(logits.float(), tokens[chunk], reduction="none", label_smoothing=smoothing)

    losses = layer(states.flatten(0, 1).index_select(0, places), within=partial(_in_chunks, losses_of))
    return Term(losses.new_zeros(rows * positions).index_copy(0, places, losses).view(rows, -1).sum(1))


def term_of_logits(logits: Tensor, targets: Sequence[Sequence[int]], batch: Batch, smoothing: float = 0.0) -> Term:
    """The same from [rows, positions, classes] of logits, which it keeps as its predictions."""
    lengths = torch.tensor([len(own) for own in targets])
    return Term(token_sums(logits, targets, batch, smoothing), 1.0, Predictions(logits, lengths))


def token_sums(logits: Tensor, targets: Sequence[Sequence[int]], batch: Batch, smoothing: float = 0.0) -> Tensor:
    """[rows]: the cross-entropy of each row's targets, which start at position 0 of [rows, positions, classes]."""
    padded = batch.padded(targets, -100)
    scores = logits.float().flatten(0, 1)
    losses = F.cross_entropy(scores, padded.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view_as(padded).sum(1)


def separate_output_layer(network: Any, argument: str) -> nn.Module | None:
    """The output layer of a transformers model, prepared for `token_term`.

    It is None unless the model only hands `argument` to its base model, and that one's output to the layer. Some scale
    or cap their logits.
    """
    layer = network.get_output_embeddings()
    body = network.base_model
    if type(layer) is not nn.Linear or body is network:
        return None
    states = torch.rand(1, 1, layer.in_features, generator=torch.Generator())
    logits = torch.full((1, 1, layer.out_features), 100.0)
    given = {}

    def stand_in_body(*_: Any, **arguments: Any) -> _BodyOutput:
        given.update(arguments)
        return _BodyOutput(last_hidden_state=states.clone())

    def stand_in_layer(inputs: Tensor) -> Tensor:
        given["states"] = inputs
        return logits.clone()

    body.forward = stand_in_body
    layer.forward = stand_in_layer  # type: ignore[method-assign,assignment]
    try:
        found = network(**{argument: states}).logits
        is_plain = given[argument] is states and torch.equal(given["states"], states) and torch.equal(found, logits)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):  # it does more than call the two
        is_plain = False
    finally:
        del body.forward
        del layer.forward
    if not is_plain:
        return None
    accept_losses(layer)
    return layer


class _BodyOutput(SimpleNamespace):
    """Stands in for the output of any base model. All else that is asked of it is None."""

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, place: int) -> Any:
        return [self.last_hidden_state][place]


def _alone_or_within(layer: Any, input: Tensor, within: Callable[..., Tensor] | None = None) -> Tensor:
    """The layer's `forward`. All chunks are one call of it, since a sharding engine gathers its weights for each."""
    weight = layer.weight
    if torch.is_grad_enabled() and hasattr(layer, "trained_rows"):
        weight = torch.where(layer.trained_rows, weight, weight.detach())
    return (within or linear)(input, weight, layer.bias)


def _in_chunks(losses_of: _Losses, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[positions, width] -> [positions] of losses"""
    size = max((_LOGITS_ON_A_CPU if states.is_cpu else _LOGITS_ON_A_GPU) // len(weight), 1)
    if len(states) <= size:
        return losses_of(linear(states, weight, bias), slice(None))
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    if is_frozen and torch.is_autocast_enabled(states.device.type):
        weight = weight.to(torch.get_autocast_dtype(states.device.type))  # once, and not for each chunk

    def of_a_chunk(chunk: slice, own: Tensor) -> Tensor:
        return losses_of(linear(own, weight, bias), chunk)

    losses = []
    for number, own in enumerate(states.split(size)):
        compute = partial(of_a_chunk, slice(number * size, (number + 1) * size))
        if is_frozen and own.requires_grad:
            losses.append(_differentiated_at_once(compute, own))
        else:
            losses.append(checkpoint(compute, own, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(losses)


def _differentiated_at_once(compute: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """Each loss depends on its own state alone, so its gradient can be taken now and the logits be dropped."""
    apart = states.detach().requires_grad_()
    losses = compute(apart)
    (gradients,) = torch.autograd.grad(losses.sum(), apart)
    zeros_with_the_gradient = ((states - states.detach()).float() * gradients).sum(1)
    return losses.detach() + zeros_with_the_gradient
