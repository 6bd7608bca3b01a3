"""Scores how well listed phrases are recognised, and all other words. Case and punctuation do not count."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from asr_train.scoring.error_rates import Pair, align
from asr_train.scoring.segments import Segmentation
from asr_train.scoring.uncertainty import rate_interval
from asr_train.text.normalise import Normaliser, plain_text
from asr_train.text.scripts import join, mixed_units

Phrase = tuple[str, ...]


def score_hotwords(pairs: Sequence[Pair], phrases: Sequence[str], normaliser: Normaliser) -> dict[str, Any]:
    """Gives the phrases' recall and false alarms, and the error rate elsewhere.

    A phrase is missed as often as an utterance's reference has it more often than its hypothesis does.
    """

    @cache
    def listed_in(language: str | None) -> tuple[set[Phrase], set[int]]:
        texts = [plain_text(normaliser(phrase, language), language) for phrase in phrases]
        listed = {tuple(mixed_units(text)) for text in texts} - {()}
        return listed, set(map(len, listed))

    said = Counter[Phrase]()
    missed = Counter[Phrase]()
    false_alarms = 0
    by_unit = []
    for pair in map(Pair.plain, pairs):
        reference, hypothesis = pair.units("mer")
        listed, lengths = listed_in(pair.language)
        wanted, in_reference = _find(reference, listed, lengths)
        found, in_hypothesis = _find(hypothesis, listed, lengths)
        said.update(wanted)
        missed.update(wanted - found)
        false_alarms += (found - wanted).total()
        by_unit.append(_outside_the_phrases(pair, in_reference, in_hypothesis))
    counts = np.array([each.sum(0) for each in by_unit]).reshape(-1, 2)
    segmentation = Segmentation(counts[:, 1], [pair.source for pair in pairs])
    errors, units = segmentation.counts(counts, by_unit.__getitem__).T
    occurrences = said.total()
    misses = missed.total()
    terms = {phrase for language in {pair.language for pair in pairs} for phrase in listed_in(language)[0]}
    recall = None
    if occurrences:
        recall = 100 * (1 - misses / occurrences)
    other_error_rate = None
    if units.any():
        other_error_rate = 100 * int(errors.sum()) / int(units.sum())
    return {
        "occurrences": occurrences,
        "misses": misses,
        "missed": {join(phrase): times for phrase, times in missed.most_common()},
        "unsaid": sorted(map(join, terms.difference(said))),
        "recall": recall,
        "false_alarms": false_alarms,
        "other_error_rate": other_error_rate,
        "other_error_rate_interval": rate_interval(errors, units),
    }


def _find(
    units: Sequence[str], listed: Collection[Phrase], lengths: Collection[int]
) -> tuple[Counter[Phrase], list[bool]]:
    """Returns how often each phrase occurs, and for each unit whether it is part of one."""
    found = Counter[Phrase]()
    is_listed = [False] * len(units)
    for length in lengths:
        for start in range(len(units) - length + 1):
            phrase = tuple(units[start : start + length])
            if phrase in listed:
                found[phrase] += 1
                is_listed[start : start + length] = [True] * length
    return found, is_listed


def _outside_the_phrases(pair: Pair, in_reference: list[bool], in_hypothesis: list[bool]) -> np.ndarray:
    """Returns [aligned units outside the phrases, 2]: whether each is an error, and whether the reference has it.

    An inserted unit of a listed phrase is a false alarm instead.
    """
    reference_flags = iter(in_reference)
    hypothesis_flags = iter(in_hypothesis)
    rows = []
    for reference, hypothesis in align(pair):
        is_listed = False
        if hypothesis is not None:
            is_listed = next(hypothesis_flags)
        if reference is not None:
            is_listed = next(reference_flags)
        if not is_listed:
            rows.append((reference != hypothesis, reference is not None))
    return np.array(rows, np.int64).reshape(-1, 2)
