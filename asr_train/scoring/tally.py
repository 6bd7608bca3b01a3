"""One system's errors on a set, counted once, and the rates, intervals and differences that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from asr_train.scoring.error_rates import PLAIN, Pair, count_all, errors_by_unit, totals
from asr_train.scoring.segments import Segmentation
from asr_train.scoring.uncertainty import Difference, rate_interval


@dataclass(frozen=True)
class Tally:
    pairs: Sequence[Pair]
    counts: dict[str, np.ndarray]  # by rate, as from `count_errors`
    # Whether its figures are to tell of new speakers and recordings too, and not only of more clips from these.
    generalises: bool = True

    @classmethod
    def of(cls, pairs: Sequence[Pair], generalises: bool = True) -> Self:
        return cls(pairs, count_all(pairs), generalises)

    def part(self, places: Sequence[int]) -> "Tally":
        rows = np.array(places, np.int64)
        counts = {rate: table[rows] for rate, table in self.counts.items()}
        return Tally([self.pairs[place] for place in places], counts, self.generalises)

    @cached_property
    def segmentation(self) -> Segmentation:
        sources = [pair.source if self.generalises else None for pair in self.pairs]
        return Segmentation(self.counts[PLAIN + "mer"][:, 3], sources)

    def scores(self) -> dict[str, Any]:
        """All rates with their intervals, and the counts."""
        scores = totals(self.pairs, self.counts)
        for rate in self.counts:
            errors, lengths = self._by_segment(rate).T
            scores[f"{rate}_interval"] = rate_interval(errors, lengths)
        return scores

    def shared_with(self, other: "Tally") -> tuple["Tally", "Tally"]:
        """Both systems on the utterances that both have a transcript of. They list the same ones."""
        both = zip(self.pairs, other.pairs, strict=True)
        shared = [place for place, pairs in enumerate(both) if None not in (pairs[0].hypothesis, pairs[1].hypothesis)]
        if len(shared) == len(self.pairs):
            return self, other
        return self.part(shared), other.part(shared)

    def minus(self, first: "Tally", rate: str) -> Difference:
        first, second = first.shared_with(self)
        first_errors, second_errors, lengths = first._by_segment(rate, second).T  # noqa: SLF001
        return Difference.of(second_errors - first_errors, lengths)

    def _by_segment(self, rate: str, *others: "Tally") -> np.ndarray:
        """Returns [segments, systems + 1]: the errors of this system and of the others, and the length."""
        systems = (self, *others)

        def by_unit(place: int) -> np.ndarray:
            errors = [errors_by_unit(system.pairs[place], rate) for system in systems]
            return np.column_stack([*errors, np.ones_like(errors[0])])

        errors = [system.counts[rate][:, :3].sum(1) for system in systems]
        return self.segmentation.counts(np.column_stack([*errors, self.counts[rate][:, 3]]), by_unit)
