"""Aligns hypotheses with their references, and gives error rates with their intervals and significance."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.text.normalise import plain_text
from asr_train.text.scripts import mixed_units

# How each error rate splits a text. The mixed rate uses characters in scripts without spaces, and words elsewhere.
UNITS: dict[str, Callable[[str], Sequence[str]]] = {
    "wer": str.split,
    "cer": lambda text: text.replace(" ", ""),
    "mer": mixed_units,
}
PLAIN = "plain_"  # before a rate's name: without case and punctuation
RATES = (*UNITS, *(PLAIN + rate for rate in UNITS))
EDITS = ("substitutions", "deletions", "insertions")


class Pair(NamedTuple):
    """One utterance's reference and hypothesis, both already normalised."""

    id: str
    reference: str
    hypothesis: str | None  # None if it is missing: the pair then counts towards no rate
    speaker: str | None = None
    corpus: str | None = None
    language: str | None = None

    def plain(self) -> "Pair":
        """Returns the pair without case and punctuation."""
        reference = plain_text(self.reference, self.language)
        hypothesis = self.hypothesis and plain_text(self.hypothesis, self.language)
        return self._replace(reference=reference, hypothesis=hypothesis)

    def units(self, rate: str) -> tuple[Sequence[str], Sequence[str]]:
        """Returns what a rate counts in the reference and in the hypothesis, which is nothing if that is missing."""
        if self.hypothesis is None:
            return [], []
        if rate.startswith(PLAIN):
            return self.plain().units(rate.removeprefix(PLAIN))
        return UNITS[rate](self.reference), UNITS[rate](self.hypothesis)


def align(pair: Pair, rate: str = "mer") -> list[tuple[str | None, str | None]]:
    """Returns (reference unit, hypothesis unit) tuples. One side is None at an insertion or a deletion."""
    reference, hypothesis = pair.units(rate)
    aligned: list[tuple[str | None, str | None]] = []
    for block in Levenshtein.opcodes(reference, hypothesis):
        aligned += zip_longest(
            reference[block.src_start : block.src_end], hypothesis[block.dest_start : block.dest_end]
        )
    return aligned


def count_errors(pairs: Iterable[Pair], rate: str) -> np.ndarray:
    """Returns [utterances, 4]: substitutions, deletions, insertions, and the length of the reference."""
    rows = []
    for pair in pairs:
        reference, hypothesis = pair.units(rate)
        edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
        rows.append((edits["replace"], edits["delete"], edits["insert"], len(reference)))
    return np.array(rows, np.int64).reshape(-1, 4)


def errors_by_unit(pair: Pair, rate: str) -> np.ndarray:
    """Returns [units of the reference]: the errors at each. An insertion goes to the next unit, or to the last."""
    reference, hypothesis = pair.units(rate)
    places = [min(edit.src_pos, len(reference) - 1) for edit in Levenshtein.editops(reference, hypothesis)]
    return np.bincount(np.array(places, np.int64), minlength=len(reference))


def count_all(pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
    """Returns the output of `count_errors` for each rate, literal and plain."""
    counts = {rate: count_errors(pairs, rate) for rate in UNITS}
    plain = [pair.plain() for pair in pairs]
    is_plain_already = plain == pairs
    for rate in UNITS:
        counts[PLAIN + rate] = counts[rate] if is_plain_already else count_errors(plain, rate)
    return counts


def percentage(counts: np.ndarray) -> float | None:
    """Returns the error rate for the output of `count_errors`, or None if all references are empty."""
    length = int(counts[:, 3].sum())
    if length:
        return 100 * int(counts[:, :3].sum()) / length
    return None


def totals(pairs: Sequence[Pair], counts: dict[str, np.ndarray] | None = None) -> dict[str, Any]:
    counts = counts or count_all(pairs)
    *edits, words = counts["wer"].sum(0).tolist()
    return {
        **{rate: percentage(table) for rate, table in counts.items()},
        "errors": sum(edits),
        "words": words,
        **dict(zip(EDITS, edits, strict=True)),
        "plain_characters": int(counts["plain_cer"][:, 3].sum()),
        "utterances": len(pairs),
        "missing": sum(pair.hypothesis is None for pair in pairs),
    }


def confusions(pairs: Sequence[Pair], most: int) -> list[tuple[str | None, str | None, int]]:
    """Returns the most frequent errors, each as the reference's unit, the hypothesis's, and a count."""
    counts = Counter(units for pair in pairs for units in align(pair) if units[0] != units[1])
    return [(reference, hypothesis, count) for (reference, hypothesis), count in counts.most_common(most)]


def worst(pairs: Sequence[Pair], most: int) -> list[int]:
    """Returns the indices of the pairs with the most errors. In a tie, the shorter reference comes first."""
    counts = count_errors(pairs, "mer")
    errors = counts[:, :3].sum(1)
    order = np.lexsort((counts[:, 3], -errors))
    return [place for place in order[:most].tolist() if errors[place]]


RESAMPLES = 2000
_MOST_CELLS = 2_000_000


def interval(errors: np.ndarray, lengths: np.ndarray, least: float = 0.0) -> list[float] | None:
    """Returns the 95% bootstrap interval of 100 * sum(errors) / sum(lengths). Both are [segments].

    `least` is the lowest value that is possible.
    """
    segments = int(np.count_nonzero(lengths))
    if segments < 2:
        return None
    # Segments with the same counts are interchangeable. Resampling groups of them keeps large test sets fast.
    kinds, sizes = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draw = np.random.default_rng(0)
    parts = [draw.multinomial(len(errors), sizes / len(errors), count) @ kinds for count in _portions(len(kinds))]
    wrong, total = np.concatenate(parts).T
    bounds = np.percentile(100 * wrong[total > 0] / total[total > 0], [2.5, 97.5])
    estimate = 100 * errors.sum() / lengths.sum()
    return np.maximum(estimate + _widening(segments) * (bounds - estimate), least).tolist()


def _widening(segments: int) -> float:
    """The factor by which percentiles are too close, as they take the spread of a few segments for the true one."""
    freedom = segments - 1
    # The ratio of Student's 97.5% quantile to the normal one, to within 2%.
    student_over_normal = 1 + 1.21 / freedom + 1.44 / freedom**2 + 1.3 / freedom**3 + 1.53 / freedom**4
    return student_over_normal * math.sqrt(segments / freedom)


def paired_p_value(differences: np.ndarray) -> float:
    """Makes a two-sided permutation test. `differences` is [segments]: one system's errors minus the other's."""
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    resamples = 10 * RESAMPLES
    positives = np.random.default_rng(0).binomial(counts, 0.5, (resamples, len(counts)))
    totals = (2 * positives - counts) @ sizes
    as_extreme = int((np.abs(totals) >= abs(differences.sum())).sum())
    return (1 + as_extreme) / (1 + resamples)


def _portions(width: int) -> Iterator[int]:
    """Splits the resamples into portions that fit in memory."""
    size = max(1, _MOST_CELLS // width)
    return (min(size, RESAMPLES - start) for start in range(0, RESAMPLES, size))
