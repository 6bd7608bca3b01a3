"""Conditions for a comparison's last model, such as `test:wer<=0.9x` or `speed>20`."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from asr_train.core.errors import UserError, suggest
from asr_train.scoring.error_rates import RATES
from asr_train.scoring.results import Result

_FORM = re.compile(
    r"\s*(?:(?P<data>.+?)\s*:\s*)?(?P<figure>\w+)\s*(?P<sign>[<>]=?)\s*(?P<bound>\d+\.?\d*|\.\d+)\s*(?P<unit>[x%]?)\s*",
    re.IGNORECASE,
)
_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OF_THE_GLOSSARY = ("recall", "false_alarms")
_MEGABYTE = 1e6


def _in_megabytes(key: str) -> Callable[[Result], float | None]:
    return lambda result: result[key] and result[key] / _MEGABYTE


_FIGURES: dict[str, Callable[[Result], float | None]] = {
    **{rate: operator.itemgetter(rate) for rate in RATES},
    "speed": operator.itemgetter("audio_seconds_per_second"),
    "memory_mb": _in_megabytes("memory_bytes"),
    "size_mb": _in_megabytes("size_bytes"),
    "recall": lambda result: result["glossary"]["recall"],
    "false_alarms": lambda result: result["glossary"]["false_alarms"],
}


class Requirement(NamedTuple):
    text: str
    data: str | None  # the name of its set; None for every set
    figure: str
    sign: str
    bound: float
    is_relative: bool  # to the first model's figure

    @classmethod
    def parse(cls, text: str, sets: Mapping[str, str], models: int, has_glossary: bool) -> Self:
        """`sets` has each set's name by what it may be called."""
        parts = _FORM.fullmatch(text)
        if not parts:
            raise UserError(
                f"'{text}' is no requirement. Write one such as 'test:wer<12' or 'test:wer<=0.9x', and in a shell "
                "put it in quotes."
            )
        figure = parts["figure"].lower()
        is_relative = parts["unit"].lower() == "x"
        if figure not in _FIGURES:
            raise UserError(f"'{text}' names the figure '{figure}', and there is none. {suggest(figure, _FIGURES)}")
        if parts["data"] and parts["data"] not in sets:
            raise UserError(
                f"'{text}' names the set '{parts['data']}', and there is none. {suggest(parts['data'], sets)}"
            )
        if figure in _OF_THE_GLOSSARY and not has_glossary:
            raise UserError(f"'{text}' needs a glossary. Name one with --glossary.")
        if figure == "recall" and not parts["unit"] and 0 < float(parts["bound"]) <= 1:
            raise UserError(f"'{text}' would hardly ever fail, since recall is in percent. Write, say, 'recall>90'.")
        if is_relative and models < 2:
            raise UserError(f"'{text}' measures the last model against the first, and there is only one.")
        return cls(text, sets.get(parts["data"]), figure, parts["sign"], float(parts["bound"]), is_relative)

    def check(self, by_set: Sequence[Sequence[Result]]) -> Iterator[dict[str, Any]]:
        """Yields its outcome on each of its sets. A figure that is missing or is of part of a set fails it."""
        for results in by_set:
            first = results[0]
            last = results[-1]
            if self.data not in (None, last["data"]):
                continue
            value = _FIGURES[self.figure](last)
            limit: float | None = self.bound
            is_complete = last["complete"]
            if self.is_relative:
                base = _FIGURES[self.figure](first)
                limit = base and self.bound * base
                is_complete = is_complete and first["complete"]
            # Rounded, since 0.9 times 10 errors must equal 9 of them.
            is_within = value is not None and limit is not None and _SIGNS[self.sign](round(value, 9), round(limit, 9))
            yield {
                "requirement": self.text,
                "data": last["data"],
                "set": last["set"],
                "figure": self.figure,
                "value": value,
                "limit": limit,
                "complete": is_complete,
                "met": is_complete and is_within,
            }
