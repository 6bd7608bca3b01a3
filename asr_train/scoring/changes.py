"""Tells what a system's errors are: which words another has mended and broken, and how many are only of style."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import plain_text
from asr_train.text.scripts import join, mixed_units
from asr_train.text.style import Style

KINDS = ("words", "numbers", "case", "punctuation")

_MOST_LISTED = 20
_MOST_SPELLINGS = 3
_LONGEST_PHRASE = 5  # units; a longer run of errors is a lost sentence, and no habit
_FEWEST_TIMES = 2  # for a phrase to be listed


class _Mistake(NamedTuple):
    """A run of errors: these units of the reference, and what was written for them."""

    start: int
    end: int
    written: Sequence[str]
    by_unit: dict[int, str]  # what stands for each wrong unit of the reference; nothing if it was deleted
    inserted: list[str]

    @property
    def errors(self) -> int:
        return len(self.by_unit) + len(self.inserted)


def _mistakes(reference: Sequence[str], hypothesis: Sequence[str]) -> Iterator[_Mistake]:
    blocks = Levenshtein.opcodes(reference, hypothesis).as_list()
    for is_right, group in groupby(blocks, lambda block: block[0] == "equal"):
        if is_right:
            continue
        run = list(group)
        by_unit: dict[int, str] = {}
        inserted: list[str] = []
        for tag, start, end, first, last in run:
            if tag == "insert":
                inserted += hypothesis[first:last]
            else:
                by_unit |= dict(zip(range(start, end), hypothesis[first:last] or [""] * (end - start), strict=True))
        yield _Mistake(run[0][1], run[-1][2], hypothesis[run[0][3] : run[-1][4]], by_unit, inserted)


def what_changed(first: Sequence[Pair], second: Sequence[Pair]) -> dict[str, list[dict[str, Any]]]:
    """Lists what the second system most often has right and the first has wrong, and the reverse."""
    mended = _Changes()
    broken = _Changes()
    for before, after in zip(first, second, strict=True):
        if None in (before.hypothesis, after.hypothesis) or before.hypothesis == after.hypothesis:
            continue
        reference, old = before.units("plain_mer")
        _, new = after.units("plain_mer")
        old_mistakes = list(_mistakes(reference, old))
        new_mistakes = list(_mistakes(reference, new))
        mended.add(reference, old_mistakes, new_mistakes)
        broken.add(reference, new_mistakes, old_mistakes)
    return {"mended": mended.most_frequent(), "broken": broken.most_frequent()}


class _Changes:
    """The errors that one system makes and another does not."""

    def __init__(self) -> None:
        self._words: dict[str, Counter[str]] = defaultdict(Counter)  # by what was said: what was written for it
        self._phrases: dict[str, Counter[str]] = defaultdict(Counter)
        self._inserted = Counter[str]()

    def add(self, reference: Sequence[str], mistakes: list[_Mistake], others: list[_Mistake]) -> None:
        wrong_in_both = {place for other in others for place in other.by_unit}
        for mistake in mistakes:
            for place in mistake.by_unit.keys() - wrong_in_both:
                is_whole_run = mistake.end - mistake.start == 1 and len(mistake.written) <= _LONGEST_PHRASE
                self._words[reference[place]][join(mistake.written) if is_whole_run else mistake.by_unit[place]] += 1
            if 1 < mistake.end - mistake.start <= _LONGEST_PHRASE and wrong_in_both.isdisjoint(mistake.by_unit):
                said = join(reference[mistake.start : mistake.end])
                self._phrases[said][join(mistake.written[: 2 * _LONGEST_PHRASE])] += 1
        # Once for each clip, or one loop would head the list.
        inserted = {unit for mistake in mistakes if not mistake.by_unit for unit in mistake.inserted}
        self._inserted.update(inserted.difference(*(other.written for other in others)))

    def most_frequent(self) -> list[dict[str, Any]]:
        """Each entry has what was `said`, the texts most often `written` for it, and how many `times` it changed."""
        phrases = {said: written for said, written in self._phrases.items() if written.total() >= _FEWEST_TIMES}
        entries = [(written.total(), said, _most_usual(written)) for said, written in (self._words | phrases).items()]
        entries += [(times, "", [unit]) for unit, times in self._inserted.items()]
        entries.sort(key=lambda entry: (-entry[0], -len(entry[1]), entry[1:]))
        return [{"said": said, "written": written, "times": times} for times, said, written in entries[:_MOST_LISTED]]


def _most_usual(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))[:_MOST_SPELLINGS]


def errors_by_kind(pairs: Sequence[Pair]) -> dict[str, float | None]:
    """Gives the errors of each of `KINDS` in a hundred words. The pairs must still have their case and punctuation.

    Errors of words and numbers add up to the plain mixed rate. Case and punctuation are judged at the words that are
    right, and are None if the references have none.
    """
    counts = Counter[str]()
    words = 0
    for pair in pairs:
        reference, hypothesis = pair.units("plain_mer")
        words += len(reference)
        for mistake in _mistakes(reference, hypothesis):
            letters = "".join([*reference[mistake.start : mistake.end], *mistake.written])
            counts["numbers" if any(map(str.isdigit, letters)) else "words"] += mistake.errors
    style = Style.of(pair.reference for pair in pairs)
    judged = ["words", "numbers"]
    if style.case == "mixed":
        judged.append("case")
    if style.is_punctuated:
        judged.append("punctuation")
    if judged[2:]:
        for pair in pairs:
            counts += _errors_of_style(pair)
    rates: dict[str, float | None] = dict.fromkeys(KINDS)
    if words:
        rates |= {kind: 100 * counts[kind] / words for kind in judged}
    return rates


class _Written(NamedTuple):
    plain: str
    letters: str  # in their case
    marks: str  # between it and the next word


def _errors_of_style(pair: Pair) -> Counter[str]:
    counts = Counter[str]()
    said = _as_written(pair.reference, pair.language)
    written = _as_written(pair.hypothesis or "", pair.language)
    alignment = Levenshtein.opcodes([each.plain for each in said], [each.plain for each in written])
    for block in alignment.as_matching_blocks():
        for wanted, found in zip(said[block.a : block.a + block.size], written[block.b :], strict=False):
            counts["case"] += wanted.letters != found.letters
            counts["punctuation"] += wanted.marks != found.marks
    return counts


def _as_written(text: str, language: str | None) -> list[_Written]:
    words: list[_Written] = []
    for is_mark, characters in groupby(unicodedata.normalize("NFKC", text).replace("’", "'"), _is_mark):
        part = "".join(characters)
        if not is_mark:
            units = [unit.strip("'") for unit in mixed_units(part)]
            words += [_Written(plain_text(unit, language), unit, "") for unit in units if unit]
        elif words:
            words[-1] = words[-1]._replace(marks=words[-1].marks + part.replace("“", '"').replace("”", '"'))
    return words


def _is_mark(character: str) -> bool:
    return character != "'" and unicodedata.category(character).startswith("P")
