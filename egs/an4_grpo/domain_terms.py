"""A reward of one's own: objective.reward=domain_terms:reward, with this folder on PYTHONPATH."""

from collections import Counter

from rapidfuzz.distance import Levenshtein

TERMS = {"ENTER", "ERASE", "RUBOUT", "START", "STOP", "REPEAT", "HELP", "YES", "NO", "GO"}


def reward(hypothesis: str, reference: str) -> float:
    """The negative word error rate, in which a missed or invented command word costs three errors more.

    Invented terms must cost too, or the model would learn to say them all the time.
    """
    heard, said = hypothesis.split(), reference.split()
    terms_heard, terms_said = (Counter(word for word in words if word in TERMS) for words in (heard, said))
    wrong_terms = (terms_heard - terms_said).total() + (terms_said - terms_heard).total()
    return -(Levenshtein.distance(heard, said) + 3 * wrong_terms) / max(len(said), 1)
