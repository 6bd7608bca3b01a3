"""The `decoding` settings, which a model folder stores as its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import Count, NonNegative, Range, Share, build
from asr_train.decoding.methods import METHODS


@dataclass(frozen=True)
class DecodingConfig:
    method: str = "greedy"
    beam: Count = 8
    ctc_weight: Share = 0.5  # in rescoring
    length_penalty: Annotated[float, Range("a number from 0 to 50", 0, 50)] = (
        1.0  # attention_beam divides scores by length to this power
    )
    lm: str | None = None
    lm_weight: NonNegative = 0.5
    word_bonus: float = 0.0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UserError(f"decoding.method: there is no method '{self.method}'. {suggest(self.method, METHODS)}")
        if self.lm and "lm" not in METHODS[self.method].settings:
            able = " and ".join(name for name, method in METHODS.items() if "lm" in method.settings)
            raise UserError(f"A language model acts in {able}, not in {self.method}. Choose one of those.")
        if self.beam > 1000:
            raise UserError(f"The beam is {self.beam}, and may be at most 1000.")

    @property
    def most_hypotheses(self) -> int:
        return self.beam if "beam" in METHODS[self.method].settings else 1


def stored_decoding(stored: Mapping[str, Any], folder: Path, changes: Mapping[str, Any]) -> DecodingConfig:
    """A model folder's settings with some changed. A method that cannot use its language model goes without."""
    values = {**stored, "lm": stored.get("lm") and str(folder / stored["lm"])}
    if (method := METHODS.get(changes.get("method", ""))) and "lm" not in method.settings:
        values["lm"] = None
    config = build(DecodingConfig, values | {key: None if value == "none" else value for key, value in changes.items()})
    used = {"method", "lm", *METHODS[config.method].settings, *(("lm_weight", "word_bonus") if config.lm else ())}
    if idle := [key for key in changes if key not in used]:
        without = "" if config.lm else " and no language model"
        raise UserError(
            f"{idle[0]} has no effect with the method {config.method}{without}. Change that, or leave it out."
        )
    return config
