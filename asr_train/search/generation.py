"""The token-by-token beam search, and the rules that restrict what a decoder may write next."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr_train.search.hypothesis import Hypothesis
from asr_train.search.scorer import UNSCORED, Scored, Scorer, combined

Rule = Callable[[Tensor, list[list[int]]], None]  # changes [hypotheses, classes] of logits, given each one's tokens
MustStop = Callable[[int, list[int], float], bool]  # takes a hypothesis's row, tokens and log-probability


class Generation(NamedTuple):
    """A decoder that has read a batch of audio and is about to write its first token."""

    logits: Tensor  # [rows, classes], for the first token
    # Takes the next token of each hypothesis, and the row of the last logits that each continues (None: the same
    # rows). Returns their logits, and keeps the KV cache.
    advance: Callable[[Tensor, Tensor | None], Tensor]
    end: int
    limits: list[int]  # the most tokens that each row may get


class _Prefix(NamedTuple):
    """A hypothesis that has not ended."""

    row: int
    tokens: list[int]
    log_probability: float
    scored: Scored


# A prefix with one more token: the total score, the model's part of it, the prefix's place, the token, and the scorers'
# verdict. Most are dropped, and a plain tuple is the cheapest to make.
_Candidate = tuple[float, float, int, int, Scored]


def _never(row: int, tokens: list[int], log_probability: float) -> bool:
    return False


def beam_search(
    generation: Generation,
    beam: int,
    length_penalty: float = 0.0,
    scorers: Sequence[Scorer] = (),
    must_stop: MustStop = _never,
) -> list[list[Hypothesis]]:
    """Finds each row's hypotheses, best first. A beam of 1 is greedy search.

    A hypothesis that ends keeps its place in the beam, so the beam narrows until all have ended. Its row then leaves
    the batch. One that is stopped before its end token, by its limit or by `must_stop`, `has_failed`.
    """
    scorer = combined(scorers)
    ended: list[list[Hypothesis]] = [[] for _ in generation.limits]
    prefixes = [_Prefix(row, [], 0.0, scorer.start() if scorer else UNSCORED) for row in range(len(ended))]
    logits = generation.logits
    while True:
        longer = []
        parents = []
        for row, candidates in _candidates(prefixes, logits, beam, generation.end, scorer).items():
            candidates.sort(key=lambda candidate: -candidate[0])
            for _, log_probability, parent, token, scored in candidates[: beam - len(ended[row])]:
                before = prefixes[parent].tokens
                has_ended = token == generation.end
                tokens = before if has_ended else [*before, token]
                if has_ended or len(tokens) >= generation.limits[row] or must_stop(row, tokens, log_probability):
                    total = log_probability + (scorer.finish(scored) if scorer else 0.0)
                    score = total / (len(before) + 1) ** length_penalty
                    ended[row].append(Hypothesis(tokens, score, log_probability, has_failed=not has_ended))
                else:
                    longer.append(_Prefix(row, tokens, log_probability, scored))
                    parents.append(parent)
        if not longer:
            return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in ended]
        logits = advance(generation, [prefix.tokens[-1] for prefix in longer], parents, logits)
        prefixes = longer


def _candidates(
    prefixes: list[_Prefix], logits: Tensor, beam: int, end: int, scorer: Scorer | None
) -> dict[int, list[_Candidate]]:
    """The ways in which each row's prefixes may go on."""
    count = max(beam, scorer.tokens_to_try) if scorer else beam
    scores = logits.log_softmax(-1).nan_to_num(-torch.inf, neginf=-torch.inf)
    top = scores.topk(min(count, scores.shape[1]))
    by_row: dict[int, list[_Candidate]] = {}
    for place, (gains, tokens) in enumerate(zip(top.values.tolist(), top.indices.tolist(), strict=True)):
        prefix = prefixes[place]
        own: list[_Candidate] = []
        for gain, token in zip(gains, tokens, strict=True):
            score = prefix.log_probability + gain
            if scorer is None:
                own.append((score, score, place, token, UNSCORED))
            elif token == end:
                own.append((score + scorer.finish(prefix.scored), score, place, token, prefix.scored))
            else:
                own += [(score + each.bonus, score, place, token, each) for each in scorer.extend(prefix.scored, token)]
        if not own:  # the scorers forbid every token that was tried
            own.append((-math.inf, -math.inf, place, end, prefix.scored))
        by_row.setdefault(prefix.row, []).extend(own)
    return by_row


def sequence_scores(generation: Generation, candidates: list[list[list[int]]]) -> list[list[float]]:
    """The log-probability of each of each row's token sequences, with its end token."""
    sequences = [[*tokens, generation.end] for group in candidates for tokens in group]
    totals = [0.0] * len(sequences)
    # For each sequence that has tokens left, the row of the logits that predicts the next one.
    parents = dict(enumerate(row for row, group in enumerate(candidates) for _ in group))
    logits = generation.logits
    for position in range(max(map(len, sequences))):
        tokens = [sequences[place][position] for place in parents]
        gains = logits.log_softmax(-1)[list(parents.values()), tokens]
        for place, gain in zip(parents, gains.tolist(), strict=True):
            totals[place] += gain
        unfinished = [place for place in parents if len(sequences[place]) > position + 1]
        if unfinished:
            tokens = [sequences[place][position] for place in unfinished]
            logits = advance(generation, tokens, [parents[place] for place in unfinished], logits)
            parents = {place: row for row, place in enumerate(unfinished)}
    scores = iter(totals)
    return [[next(scores) for _ in group] for group in candidates]


def advance(generation: Generation, tokens: list[int], parents: list[int], last_logits: Tensor) -> Tensor:
    """The logits after these tokens, each of which continues the row of `last_logits` that `parents` names."""
    device = last_logits.device
    order = None  # spares a copy of the cache
    if parents != list(range(len(last_logits))):
        order = torch.tensor(parents, device=device)
    return generation.advance(torch.tensor(tokens, device=device), order)


def with_draft(
    generation: Generation, draft: Sequence[int], logits: Tensor, forget: Callable[[int], None]
) -> Generation:
    """A generation of one row whose decoder has read a draft ahead, so that a step which follows it costs nothing.

    `logits` are [draft's tokens, classes], after each of them. `forget` takes so many last tokens out of the cache.
    """
    ahead = deque(zip(draft, logits.split(1), strict=True))

    def advance_by_the_draft(tokens: Tensor, parents: Tensor | None) -> Tensor:
        if ahead and parents is None and int(tokens) == ahead[0][0]:
            return ahead.popleft()[1]
        if ahead:
            forget(len(ahead))
            ahead.clear()
        return generation.advance(tokens, parents)

    return generation._replace(advance=advance_by_the_draft)


def with_rules(generation: Generation, rules: Sequence[Rule]) -> Generation:
    """The same generation, with the rules applied to all of its logits."""
    histories: list[list[int]] = [[] for _ in generation.limits]

    def apply_rules(logits: Tensor) -> Tensor:
        for rule in rules:
            rule(logits, histories)
        return logits

    def advance_by_the_rules(tokens: Tensor, parents: Tensor | None) -> Tensor:
        nonlocal histories
        if parents is not None:
            histories = [histories[parent] for parent in parents.tolist()]
        histories = [[*history, token] for history, token in zip(histories, tokens.tolist(), strict=True)]
        return apply_rules(generation.advance(tokens, parents))

    return generation._replace(logits=apply_rules(generation.logits), advance=advance_by_the_rules)
