"""Keeps a search from writing some tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asr_train.search.generation import Generation


def without_tokens(scores: Tensor, banned: Sequence[int], blank: int) -> Tensor:
    """[..., classes] of log-probabilities, in which the banned tokens' share has gone to the other tokens.

    The blank, or a decoder's end token, gets none of it. Otherwise speech would be dropped, and not respelt.
    """
    if not banned:
        return scores
    tokens = scores.clone()
    tokens[..., blank] = -torch.inf
    total = tokens.logsumexp(-1, keepdim=True)
    tokens[..., [token for token in banned if token != blank]] = -torch.inf
    tokens += (total - tokens.logsumexp(-1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
    tokens[..., blank] = scores[..., blank]
    return tokens


def generation_without(generation: Generation, banned: Sequence[int]) -> Generation:
    if not banned:
        return generation

    def allowed(logits: Tensor) -> Tensor:
        return without_tokens(logits.log_softmax(-1), banned, generation.end)

    def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
        return allowed(generation.advance(tokens, parents))

    return generation._replace(logits=allowed(generation.logits), advance=advance)
