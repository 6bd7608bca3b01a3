"""Tells when a decoder that writes token by token has gone astray. Exports copy this file, so it imports no torch."""

from collections.abc import Sequence

from asr_train.core.utterance import SAMPLE_RATE

_FEWEST_REPEATS = 3
_LONGEST_PERIOD = 64  # tokens
_SHORTEST_LOOP = 24  # tokens
_SHORTEST_LOOP_OF_LETTERS = 64  # "eight" said four times already has 24
_MOST_LETTERS = 200  # a larger vocabulary holds pieces of words
_MOST_TOKENS_A_SECOND = 50  # a script that is spelt in bytes may need nearly so many
_GUESSING = -1.5  # log-probability for each token


def token_limit(samples: int) -> int:
    """The most tokens that speech of this length can need."""
    return 8 + _MOST_TOKENS_A_SECOND * samples // SAMPLE_RATE


def is_guessing(log_probability: float, tokens: int) -> bool:
    """Whether a decoder is as unsure of its tokens as an untrained one. Neither more room nor less audio helps it."""
    return log_probability < _GUESSING * tokens


def guessing_limit(samples: int) -> int:
    """The number of tokens after which a decoder that is guessing is stopped."""
    return token_limit(samples // 2)


def shortest_loop(classes: int) -> int:
    """For how many tokens a phrase must repeat to count as a loop, in a vocabulary of this size."""
    if classes <= _MOST_LETTERS:
        return _SHORTEST_LOOP_OF_LETTERS
    return _SHORTEST_LOOP


def loop_period(tokens: Sequence[int], shortest: int = _SHORTEST_LOOP) -> int:
    """The length of the phrase that the tokens end by repeating again and again, or 0."""
    if len(tokens) < shortest:
        return 0
    for period in range(1, min(len(tokens) // _FEWEST_REPEATS, _LONGEST_PERIOD) + 1):
        length = max(_FEWEST_REPEATS * period, shortest)
        if tokens[-1] == tokens[-1 - period] and tokens[period - length :] == tokens[-length:-period]:
            return period
    return 0


def before_the_loop(tokens: Sequence[int]) -> int:
    """How many of the tokens remain if a phrase that loops at their end is kept once."""
    count = len(tokens)
    period = loop_period(tokens)
    while period and count > period and tokens[count - 1] == tokens[count - 1 - period]:
        count -= 1
    return count
