"""Reads what a run has written so far, into curves of bounded size."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from asr_train.core.errors import UserError
from asr_train.core.schema import flatten
from asr_train.scoring.ranking import ranking_score
from asr_train.storage.files import is_blanked, read_json
from asr_train.storage.jsonl import JsonRow, read_rows
from asr_train.storage.run_files import CONFIG, DIAGNOSIS, EVENTS, FINAL, METRICS
from asr_train.training.result import read_result

logger = logging.getLogger(__name__)

MOST_POINTS = 400
MOST_EVENTS = 100
_TRAINING_CURVES = ("loss", "lr", "grad_norm", "loss_scale", "reward", "kl", "length", "clipped_share", "margin")


class Curve:
    """Means over equal runs of rows. Whenever there are too many, neighbours are merged and the runs double."""

    def __init__(self) -> None:
        self._sums: list[list[float]] = []  # rows, steps, values
        self._rows_a_point = 1

    def add(self, step: int, value: float) -> None:
        if self._sums and (last := self._sums[-1])[0] < self._rows_a_point:
            last[:] = last[0] + 1, last[1] + step, last[2] + value
            return
        if len(self._sums) == MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [[one + other for one, other in zip(*pair, strict=True)] for pair in pairs]
            self._rows_a_point *= 2
        self._sums.append([1, step, value])

    def points(self) -> tuple[list[float], list[float]]:
        return [steps / rows for rows, steps, _ in self._sums], [values / rows for rows, _, values in self._sums]


@dataclass
class RunLog:
    name: str
    settings: dict[str, Any]
    result: dict[str, Any]  # as in result.json
    events: list[JsonRow]
    diagnosis: dict[str, Any]  # of the latest validation, by set
    curves: dict[tuple[str, str], Curve] = field(default_factory=lambda: defaultdict(Curve))  # by quantity and set
    last: JsonRow = field(default_factory=dict)
    best: dict[str, JsonRow] = field(default_factory=dict)  # by set
    plain_rates_differ: bool = False
    totals: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("seconds", "data_wait_seconds", "audio_seconds"), 0.0)
    )

    def title_of(self, valid_set: str) -> str:
        if self.settings.get("data.valid_share"):
            return f"the held-out part of {valid_set}"
        return valid_set

    def add(self, row: JsonRow) -> None:
        if row["split"] == "train":
            self.last = row
            name = ""
            for key in self.totals:
                self.totals[key] += row[key]
            values = {key: row.get(key) for key in _TRAINING_CURVES}
            if row["seconds"]:
                values["speed"] = row["audio_seconds"] / row["seconds"]
                values["wait"] = 100 * row["data_wait_seconds"] / row["seconds"]
        else:
            name = row["set"]
            metric = self.settings.get("checkpoint.metric", "wer")
            values = {
                "valid_loss": row["loss"],
                "wer": row["wer"],
                "cer": row["cer"],
                "plain_wer": row.get("plain_wer"),
                "plain_cer": row.get("plain_cer"),
                "valid_reward": row.get("reward"),
            }
            self.plain_rates_differ |= row.get("plain_cer", row["cer"]) != row["cer"]
            score = ranking_score(row, metric) if row["step"] else None  # the starting weights are not ranked
            if score is not None and score <= self.best.get(name, {}).get("score", math.inf):
                self.best[name] = row | {"score": score}
        for quantity, value in values.items():
            if value is not None:
                self.curves[quantity, name].add(row["step"], value)


def read_run(name: str) -> RunLog:
    folder = Path(name)
    if not ((folder / METRICS).exists() and (folder / CONFIG).exists()):
        raise UserError(f"{name} has no {METRICS} and {CONFIG}. Name a run folder in which training has begun.")
    try:
        settings = flatten(yaml.safe_load((folder / CONFIG).read_bytes()))
        diagnosis = (
            read_json(folder / DIAGNOSIS)
            if (folder / DIAGNOSIS).exists() and not is_blanked(folder / DIAGNOSIS)
            else {}
        )
        result = read_result(folder) or {"state": "finished" if (folder / FINAL).exists() else "unfinished"}
        log = RunLog(name, settings, result, list(read_rows(folder / EVENTS)), diagnosis)
        damaged: list[int] = []
        for row in read_rows(folder / METRICS, damaged):
            log.add(row)
        if damaged:
            logger.warning("Line %d of %s is damaged and is left out.", damaged[0], folder / METRICS)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"The log or config in {name} is damaged: {error!r}") from error
    return log
