"""Search for models that write token by token. A row that has ended leaves the batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from asr_train.search.hypothesis import Hypothesis


class Generation(NamedTuple):
    """A decoder that has read a batch of audio and is about to write its first token."""

    logits: Tensor  # [rows, classes], for the first token
    # Takes the next token of each hypothesis, and the row of the last logits that each continues (None: the same
    # rows). Returns their logits, and keeps the KV cache.
    advance: Callable[[Tensor, Tensor | None], Tensor]
    end: int
    limits: list[int]  # the most tokens that each row may get


def beam_search(generation: Generation, beam: int, length_penalty: float = 0.0) -> list[list[Hypothesis]]:
    """Each row's hypotheses, best first. A beam of 1 is greedy search.

    A hypothesis that ends keeps its place in the beam, so the beam narrows until all have ended.
    """
    ended: list[list[Hypothesis]] = [[] for _ in generation.limits]
    growing = [(row, Hypothesis([], 0.0)) for row in range(len(ended))]
    logits = generation.logits
    while True:
        top = logits.log_softmax(-1).nan_to_num(-torch.inf, neginf=-torch.inf).topk(min(beam, logits.shape[1]))
        candidates: dict[int, list[tuple[float, int, int]]] = {}
        for place, (gains, tokens) in enumerate(zip(top.values.tolist(), top.indices.tolist(), strict=True)):
            row, so_far = growing[place]
            options = ((so_far.score + gain, place, token) for gain, token in zip(gains, tokens, strict=True))
            candidates.setdefault(row, []).extend(options)
        grown = []
        parents = []
        for row, choices in candidates.items():
            for score, place, token in sorted(choices, key=lambda choice: -choice[0])[: beam - len(ended[row])]:
                before = growing[place][1].tokens
                tokens = before if token == generation.end else [*before, token]
                if token == generation.end or len(tokens) >= generation.limits[row]:
                    ended[row].append(Hypothesis(tokens, score / (len(before) + 1) ** length_penalty, score))
                else:
                    grown.append((row, Hypothesis(tokens, score)))
                    parents.append(place)
        if not grown:
            return [sorted(found, key=lambda each: -each.score) for found in ended]
        logits = advance(generation, [each.tokens[-1] for _, each in grown], parents, logits)
        growing = grown


def sequence_scores(generation: Generation, candidates: list[list[list[int]]]) -> list[list[float]]:
    """The log-probability of each of each row's token sequences, with its end token."""
    sequences = [[*tokens, generation.end] for row in candidates for tokens in row]
    parents = [row for row, each in enumerate(candidates) for _ in each]
    totals = [0.0] * len(sequences)
    open_places = list(range(len(sequences)))
    logits = generation.logits
    for position in range(max(map(len, sequences))):
        gains = logits.log_softmax(-1)[parents, [sequences[place][position] for place in open_places]]
        for place, gain in zip(open_places, gains.tolist(), strict=True):
            totals[place] += gain
        going_on = [pair for pair in zip(open_places, parents, strict=True) if len(sequences[pair[0]]) > position + 1]
        if going_on:
            open_places = [place for place, _ in going_on]
            tokens = [sequences[place][position] for place in open_places]
            logits = advance(generation, tokens, [parent for _, parent in going_on], logits)
            parents = list(range(len(open_places)))
    scores = iter(totals)
    return [[next(scores) for _ in row] for row in candidates]


def advance(generation: Generation, tokens: list[int], parents: list[int], last: Tensor) -> Tensor:
    unchanged = parents == list(range(len(last)))  # spares a copy of the cache
    order = None if unchanged else torch.tensor(parents, device=last.device)
    return generation.advance(torch.tensor(tokens, device=last.device), order)
