"""The search that every token-by-token decoder transcribes with: it stops loops, and says which rows it failed on."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from asr_train.search.generation import Generation, beam_search
from asr_train.search.hypothesis import Hypothesis, SearchOptions
from asr_train.search.loops import before_the_loop, guessing_limit, is_guessing, loop_period, shortest_loop

IsText = Callable[[int], bool]  # false for a token such as a timestamp, which may differ in each round of a loop

_SIMILAR_LENGTH = 5  # tokens
_REWARD = 0.5  # nats, for each token beyond that


def guarded_search(
    generation: Generation, options: SearchOptions, samples: Sequence[int], is_text: IsText
) -> list[list[Hypothesis]]:
    """Finds each row's hypotheses, best first. `samples` has the length of each row's audio.

    A best hypothesis that loops or reaches its limit `has_failed`, and holds a looping phrase only once. Whether the
    speech really repeats, or goes on, shows when its audio is decoded in parts.
    """
    shortest = shortest_loop(generation.logits.shape[1])

    def must_stop(row: int, tokens: list[int], log_probability: float) -> bool:
        if len(tokens) >= guessing_limit(samples[row]) and is_guessing(log_probability, len(tokens)):
            return True
        return len(tokens) >= shortest and loop_period(list(filter(is_text, tokens)), shortest) > 0

    found = beam_search(generation, options.beam or 1, options.length_penalty, options.scorers, must_stop)
    guarded = []
    for best, *others in found:
        if best.has_failed:
            best = _cut_back(best, is_text)
        ranked = [best, *(each for each in others if not each.has_failed)]
        if not options.length_penalty and not best.has_failed:
            ranked = _whole_ones_first(ranked)
        guarded.append(ranked)
    return guarded


def _whole_ones_first(ranked: list[Hypothesis]) -> list[Hypothesis]:
    """Every token costs something, so a transcript that skips a sentence may be the likeliest. Longer ones gain."""
    lengths = [len(set(pairwise(each.tokens))) for each in ranked]  # to which a repeated sentence adds nothing
    rewarded = []
    for hypothesis, length in zip(ranked, lengths, strict=True):
        reward = _REWARD * max(length - lengths[0] - _SIMILAR_LENGTH, 0)
        rewarded.append(hypothesis._replace(score=hypothesis.score + reward))
    return sorted(rewarded, key=lambda hypothesis: -hypothesis.score)


def _cut_back(hypothesis: Hypothesis, is_text: IsText) -> Hypothesis:
    """A hypothesis that was stopped, without its loop. A mere guess does not count as a failure worth another try."""
    tokens = hypothesis.tokens
    places = [place for place, token in enumerate(tokens) if is_text(token)]
    kept = before_the_loop([tokens[place] for place in places])
    if kept < len(places):
        tokens = tokens[: places[kept - 1] + 1]
    share = (len(tokens) + 1) / (len(hypothesis.tokens) + 1)  # keeps the mean, from which the confidence comes
    return hypothesis._replace(
        tokens=tokens,
        log_probability=share * hypothesis.log_probability,
        has_failed=not is_guessing(hypothesis.log_probability, len(hypothesis.tokens)),
    )
