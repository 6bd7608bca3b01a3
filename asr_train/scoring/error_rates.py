"""Aligns hypotheses with their references, and counts their errors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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


class Source(NamedTuple):
    """What makes the errors of several utterances alike."""

    kind: str  # speaker or recording
    name: str


class Pair(NamedTuple):
    """One utterance's reference and hypothesis, both already normalised."""

    id: str
    reference: str
    hypothesis: str | None  # None if it is missing: the pair then counts towards no rate
    speaker: str | None = None
    corpus: str | None = None
    language: str | None = None
    recording: str | None = None  # the one that it is a part of

    @property
    def source(self) -> Source | None:
        if self.speaker:
            return Source("speaker", self.speaker)
        if self.recording:
            return Source("recording", self.recording)
        return None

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
        edits = [edit[0] for edit in Levenshtein.editops(reference, hypothesis).as_list()]
        rows.append((edits.count("replace"), edits.count("delete"), edits.count("insert"), len(reference)))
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
