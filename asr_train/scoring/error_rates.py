"""Aligns hypotheses with their references and counts the errors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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
        reference, hypothesis = (
            NAMED["basic"](text or "", self.language) for text in (self.reference, self.hypothesis)
        )
        return self._replace(reference=reference, hypothesis=hypothesis)


def align(pair: Pair, rate: str = "mer") -> list[tuple[str | None, str | None]]:
    """Aligned (reference unit, hypothesis unit) tuples. One side is None at an insertion or a deletion."""
    said = UNITS[rate](pair.reference)
    heard = UNITS[rate](pair.hypothesis or "")
    blocks = Levenshtein.opcodes(said, heard)
    return [
        both
        for each in blocks
        for both in zip_longest(said[each.src_start : each.src_end], heard[each.dest_start : each.dest_end])
    ]


def count_errors(pairs: Iterable[Pair], rate: str) -> np.ndarray:
    """Returns [utterances, 4]: substitutions, deletions, insertions, and the length of the reference."""
    rows = []
    for pair in pairs:
        said = UNITS[rate](pair.reference)
        edits = Counter(edit.tag for edit in Levenshtein.editops(said, UNITS[rate](pair.hypothesis or "")))
        rows.append((edits["replace"], edits["delete"], edits["insert"], len(said)))
    return np.array(rows, np.int64).reshape(-1, 4)


def count_all(pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
    """`count_errors` for each rate, literal and plain."""
    plain = [pair.plain() for pair in pairs]
    literal = {rate: count_errors(pairs, rate) for rate in UNITS}
    return literal | {PLAIN + rate: literal[rate] if plain == pairs else count_errors(plain, rate) for rate in UNITS}


def percentage(counts: np.ndarray) -> float | None:
    """The error rate for the output of `count_errors`, or None if all references are empty."""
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
