"""Chooses languages from a model's log-probabilities. Exports run this too, so it imports only numpy."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

Scores = Mapping[str, float]  # by language, in nats

PREFERENCE = 1.0  # added to the language that a model prefers, on top of what its fine-tune has done for that

_RARE_SHARE = 0.03  # what a corpus is taken to have of a language that its sample lacks
_UNSEEN_CLIPS = 4  # are added to a sample, so that a small one says little
_ROUNDS = 3
_SWITCH = 1.5  # the cost of a change of language within a recording
_WITHIN_A_RECORDING = 0.5  # the weight of what its other stretches say, which share a voice and so its errors
_CLEARLY_LIKELIER = 2.4  # nats a token; with Parakeet v3, accented English reaches 2.2, and Russian starts at 2.6


def likeliest(scores: Scores, bonus: Scores) -> str:
    return max(scores, key=lambda language: scores[language] + bonus.get(language, 0.0))


def preference_for(language: str | None) -> dict[str, float]:
    """The bonus of a clip that stands alone, for a model that prefers this language."""
    if language is None:
        return {}
    return {language: PREFERENCE}


def bonus_from(sample: Sequence[Scores], preference: Scores) -> dict[str, float]:
    """The log-prior of each language that a sample of clips has, against one that it lacks.

    Each language's first clip does not count, since a clip must not vouch for itself. A model's preference fades as
    the sample grows.
    """
    size = len(sample) + _UNSEEN_CLIPS
    bonus = dict(preference)
    for _ in range(_ROUNDS):
        votes = Counter(likeliest(scores, bonus) for scores in sample)
        bonus = {language: math.log1p((count - 1) / size / _RARE_SHARE) for language, count in votes.items()}
        others = max(sum(votes.values()) - len(votes), 0)
        fading = _UNSEEN_CLIPS / (others + _UNSEEN_CLIPS)
        bonus = _greater(bonus, {language: nats * fading for language, nats in preference.items()})
    return bonus


def bonus_within(stretches: Sequence[Scores], bonus: Scores) -> dict[str, float]:
    """The bonus for the stretches of one recording, given that for its corpus."""
    own = bonus_from(stretches, {})
    return _greater(bonus, {language: _WITHIN_A_RECORDING * nats for language, nats in own.items()})


def likeliest_sequence(stretches: Sequence[Scores], weights: Sequence[float], bonus: Scores) -> list[str]:
    """A language for each stretch of a recording, by Viterbi's algorithm. Each change must be worth its cost."""
    languages = list(stretches[0])
    prior = np.array([bonus.get(language, 0.0) for language in languages])
    totals = np.zeros(len(languages))
    origins = []  # for each stretch and language, the language of the stretch before
    for scores, weight in zip(stretches, weights, strict=True):
        switched = totals.max() - _SWITCH
        origins.append(np.where(totals >= switched, np.arange(len(languages)), totals.argmax()))
        evidence = np.array([scores[language] for language in languages]) + prior
        totals = np.maximum(totals, switched) + weight * evidence
    path = [int(totals.argmax())]
    for before in reversed(origins[1:]):
        path.append(int(before[path[-1]]))
    return [languages[place] for place in reversed(path)]


def is_clearly_foreign(free: float, restricted: float, free_tokens: int) -> bool:
    """Whether speech is in another script, by the log-likelihoods of its free and its restricted transcript."""
    return free - restricted > _CLEARLY_LIKELIER * free_tokens


def _greater(first: Scores, second: Scores) -> dict[str, float]:
    return {language: max(first.get(language, 0.0), second.get(language, 0.0)) for language in {**first, **second}}
