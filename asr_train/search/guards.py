"""Rules that depend on what each hypothesis has written so far, and the one that ends a loop."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from asr_train.search.generation import Generation

Rule = Callable[[Tensor, list[list[int]]], None]  # changes [hypotheses, classes] of logits, given each one's tokens

_FEWEST_REPEATS, _SHORTEST_LOOP, _LONGEST_PERIOD = 3, 24, 64  # the last two in tokens


def with_rules(generation: Generation, rules: Sequence[Rule]) -> Generation:
    written: list[list[int]] = [[] for _ in generation.limits]

    def ruled(logits: Tensor) -> Tensor:
        for rule in rules:
            rule(logits, written)
        return logits

    def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
        before = written if parents is None else [written[parent] for parent in parents.tolist()]
        written[:] = [[*each, token] for each, token in zip(before, tokens.tolist(), strict=True)]
        return ruled(generation.advance(tokens, parents))

    return generation._replace(logits=ruled(generation.logits), advance=advance)


def ending_loops(end: int) -> Rule:
    """Tokens above `end`, such as timestamps, do not count. A hypothesis that loops can only end, at its own cost."""

    def rule(logits: Tensor, written: list[list[int]]) -> None:
        for place, tokens in enumerate(written):
            if loop_period([token for token in tokens if token < end]):
                logits[place] = -torch.inf
                logits[place, end] = 0

    return rule


def loop_period(tokens: Sequence[int]) -> int:
    """The length of the phrase that the tokens end by repeating again and again, or 0."""
    for period in range(1, min(len(tokens) // _FEWEST_REPEATS, _LONGEST_PERIOD) + 1):
        length = max(_FEWEST_REPEATS * period, _SHORTEST_LOOP)
        if tokens[-1] == tokens[-1 - period] and tokens[period - length :] == tokens[-length:-period]:
            return period * (length <= len(tokens))
    return 0


def before_the_loop(tokens: Sequence[int]) -> int:
    """How many of the tokens remain if a phrase that loops at their end is kept once."""
    count = len(tokens)
    period = loop_period(tokens)
    while period and count > period and tokens[count - 1] == tokens[count - 1 - period]:
        count -= 1
    return count
