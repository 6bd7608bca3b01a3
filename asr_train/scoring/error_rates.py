"""Aligns hypotheses with their references, and gives error rates with their intervals and significance.

Whole utterances are resampled, because the errors within an utterance are correlated.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train.text.normalise import NAMED
from asr_train.text.scripts import mixed_units

# How each error rate splits a text. The mixed rate uses characters in scripts without spaces, and words elsewhere.
UNITS: dict[str, Callable[[str], Sequence[str]]] = {
    "wer": str.split,
    "cer": lambda text: text.replace(" ", ""),
    "mer": mixed_units,
}
PLAIN = "plain_"  # before a rate's name: without case and punctuation
EDITS = ("substitutions", "deletions", "insertions")


class Pair(NamedTuple):
    """One utterance's reference and hypothesis, both already normalised."""

    id: str
    reference: str
    hypothesis: str | None  # None if it is missing, which is scored as empty
    speaker: str | None = None
    corpus: str | None = None
    language: str | None = None

    def plain(self) -> "Pair":
        """Returns the pair without case and punctuation."""
        basic = NAMED["basic"]
        return self._replace(
            reference=basic(self.reference, self.language), hypothesis=basic(self.hypothesis or "", self.language)
        )


def align(pair: Pair, rate: str = "mer") -> list[tuple[str | None, str | None]]:
    """Returns (reference unit, hypothesis unit) tuples. One side is None at an insertion or a deletion."""
    reference = UNITS[rate](pair.reference)
    hypothesis = UNITS[rate](pair.hypothesis or "")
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
        reference = UNITS[rate](pair.reference)
        hypothesis = UNITS[rate](pair.hypothesis or "")
        edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
        rows.append((edits["replace"], edits["delete"], edits["insert"], len(reference)))
    return np.array(rows, np.int64).reshape(-1, 4)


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


def interval(errors: np.ndarray, lengths: np.ndarray) -> list[float] | None:
    """Returns the 95% percentile bootstrap interval of 100 * sum(errors) / sum(lengths). Both are [utterances]."""
    if len(errors) < 2 or not lengths.any():
        return None
    # Utterances with the same counts are interchangeable. Resampling groups of them keeps large test sets fast.
    kinds, sizes = np.unique(np.stack([errors, lengths], 1), axis=0, return_counts=True)
    draw = np.random.default_rng(0)
    parts = [draw.multinomial(len(errors), sizes / len(errors), count) @ kinds for count in _portions(len(kinds))]
    wrong, total = np.concatenate(parts).T
    return np.percentile(100 * wrong[total > 0] / total[total > 0], [2.5, 97.5]).tolist()


def paired_p_value(differences: np.ndarray) -> float:
    """Makes a two-sided permutation test. `differences` is [utterances]: one system's errors minus the other's."""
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
