"""Word and character errors, as counts that can be added over utterances and ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein


@dataclass(frozen=True)
class Errors:
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    @staticmethod
    def between(reference: Sequence[str], hypothesis: Sequence[str]) -> "Errors":
        edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
        return Errors(edits["replace"], edits["delete"], edits["insert"], len(reference))

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
            self.length + other.length,
        )

    @property
    def total(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float | None:
        """A percentage; None if the references are empty."""
        return 100 * self.total / self.length if self.length else None


def score(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Totals over (reference, hypothesis) pairs. Characters are counted without spaces."""
    words = sum((Errors.between(said.split(), heard.split()) for said, heard in pairs), Errors())
    characters = sum((Errors.between(said.replace(" ", ""), heard.replace(" ", "")) for said, heard in pairs), Errors())
    return {
        "wer": words.rate,
        "cer": characters.rate,
        "errors": words.total,
        "words": words.length,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
        "utterances": len(pairs),
    }
