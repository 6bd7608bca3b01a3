"""How well listed phrases are recognised, and all other words. Case and punctuation do not count."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from asr_train.scoring.error_rates import Pair, align
from asr_train.scoring.statistics import interval
from asr_train.text.normalise import NAMED, Normaliser
from asr_train.text.scripts import mixed_units

Phrase = tuple[str, ...]


def score_hotwords(pairs: Sequence[Pair], phrases: Sequence[str], normaliser: Normaliser) -> dict[str, Any]:
    """A phrase is missed as often as an utterance's reference has it more often than its hypothesis does."""

    @cache
    def listed_in(language: str | None) -> tuple[set[Phrase], set[int]]:
        listed = {tuple(mixed_units(NAMED["basic"](normaliser(each, language), language))) for each in phrases} - {()}
        return listed, set(map(len, listed))

    occurrences = misses = false_alarms = 0
    others = []  # for each utterance: the errors outside the phrases, and the reference's units there
    for pair in map(Pair.plain, pairs):
        (said, in_said), (heard, in_heard) = (
            _find(mixed_units(text or ""), *listed_in(pair.language)) for text in (pair.reference, pair.hypothesis)
        )
        occurrences += said.total()
        misses = misses + (said - heard).total()
        false_alarms = false_alarms + (heard - said).total()
        others.append((_other_errors(pair, in_said, in_heard), in_said.count(False)))
    errors, units = np.array(others).reshape(-1, 2).T
    return {
        "occurrences": occurrences,
        "misses": misses,
        "recall": 100 * (1 - misses / occurrences) if occurrences else None,
        "false_alarms": false_alarms,
        "other_error_rate": 100 * int(errors.sum()) / int(units.sum()) if units.any() else None,
        "other_error_rate_interval": interval(errors, units),
    }


def _find(units: list[str], listed: Collection[Phrase], lengths: Collection[int]) -> tuple[Counter[Phrase], list[bool]]:
    """How often each phrase occurs, and for each unit whether it is part of one."""
    found = Counter[Phrase]()
    is_listed = [False] * len(units)
    for length in lengths:
        for start in range(len(units) - length + 1):
            phrase = tuple(units[start : start + length])
            if phrase in listed:
                found[phrase] += 1
                is_listed[start : start + length] = [True] * length
    return found, is_listed


def _other_errors(pair: Pair, in_said: list[bool], in_heard: list[bool]) -> int:
    """An inserted unit counts unless it is part of a listed phrase, which makes it a false alarm."""
    said_flags = iter(in_said)
    heard_flags = iter(in_heard)
    errors = 0
    for said, heard in align(pair):
        is_listed = heard is not None and next(heard_flags)
        is_listed = is_listed if said is None else next(said_flags)
        errors += said != heard and not is_listed
    return errors
