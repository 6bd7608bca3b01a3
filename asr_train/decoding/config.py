"""The `decoding` settings, which a model folder stores as its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from asr_train.core.errors import UserError
from asr_train.core.schema import Count, NonNegative, Share, build

Method = Literal["greedy", "ctc_beam", "attention_beam", "rescoring"]


@dataclass(frozen=True)
class DecodingConfig:
    method: Method = "greedy"
    beam: Count = 8
    ctc_weight: Share = 0.5  # in rescoring
    length_penalty: NonNegative = 1.0  # attention_beam divides scores by length to this power
    lm: str | None = None
    lm_weight: NonNegative = 0.5
    word_bonus: float = 0.0

    def __post_init__(self) -> None:
        if self.lm and self.method not in ("ctc_beam", "rescoring"):
            raise UserError(
                f"A language model acts in ctc_beam and rescoring, not in {self.method}. Choose one of those."
            )
        if self.beam > 1000:
            raise UserError(f"The beam is {self.beam}, and may be at most 1000.")


def stored_decoding(stored: Mapping[str, Any], folder: Path, changes: Mapping[str, Any]) -> DecodingConfig:
    """A model folder's settings with some changed. Its language model lapses with a method that cannot use one."""
    values = {**stored, "lm": stored.get("lm") and str(folder / stored["lm"])}
    if changes.get("method") in ("greedy", "attention_beam"):
        values["lm"] = None
    config = build(DecodingConfig, values | {key: None if value == "none" else value for key, value in changes.items()})
    used = {
        "beam": config.method != "greedy",
        "ctc_weight": config.method == "rescoring",
        "length_penalty": config.method == "attention_beam",
        "lm_weight": config.lm,
        "word_bonus": config.lm,
    }
    if idle := [key for key in changes if not used.get(key, True)]:
        without = "" if config.lm else " and no language model"
        raise UserError(
            f"{idle[0]} has no effect with the method {config.method}{without}. Change that, or leave it out."
        )
    return config
