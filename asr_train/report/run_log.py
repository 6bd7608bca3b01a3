"""Reads what a run has written so far, into curves of bounded size."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from asr_train import migrations
from asr_train.core.errors import UserError
from asr_train.core.schema import flatten
from asr_train.scoring.error_rates import RATES
from asr_train.scoring.results import telling_rates
from asr_train.scoring.verdict import ranking_score
from asr_train.storage.files import JsonRow, is_blanked, read_json, read_rows
from asr_train.storage.run_files import CONFIG, DIAGNOSIS, EVENTS, FINAL, METRICS
from asr_train.storage.shareable import distinct, shareable_name
from asr_train.training.result import read_result

logger = logging.getLogger(__name__)

MOST_POINTS = 400
MOST_EVENTS = 100
_TRAINING_CURVES = ("loss", "lr", "grad_norm", "loss_scale", "reward", "kl", "length", "clipped_share", "margin")


@dataclass
class _Sums:
    rows: int
    steps: float
    values: float

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(self.rows + other.rows, self.steps + other.steps, self.values + other.values)


class Curve:
    """A curve whose points are means of equally many rows. Whenever there are too many, neighbours are merged."""

    def __init__(self) -> None:
        self._points: list[_Sums] = []
        self._rows_a_point = 1

    def add(self, step: int, value: float) -> None:
        row = _Sums(1, step, value)
        if self._points and self._points[-1].rows < self._rows_a_point:
            self._points[-1] += row
            return
        if len(self._points) == MOST_POINTS:
            self._points = [one + other for one, other in zip(self._points[::2], self._points[1::2], strict=True)]
            self._rows_a_point *= 2
        self._points.append(row)

    def points(self) -> tuple[list[float], list[float]]:
        steps = [point.steps / point.rows for point in self._points]
        values = [point.values / point.rows for point in self._points]
        return steps, values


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
    _by_telling_rates: dict[tuple[str, ...], JsonRow] = field(default_factory=dict)
    totals: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("seconds", "data_wait_seconds", "audio_seconds"), 0.0)
    )

    @property
    def metric(self) -> str:
        return str(self.settings.get("checkpoint.metric", "wer"))

    @property
    def telling_rows(self) -> list[JsonRow]:
        """A few validations, whose `telling_rates` are those of all."""
        return list(self._by_telling_rates.values())

    def title_of(self, valid_set: str) -> str:
        return self.shown(self.diagnosis.get(valid_set, {}).get("title", valid_set))

    def shown(self, text: str) -> str:
        """The text with the paths cut from the names of the validation sets in it."""
        sets = dict.fromkeys(name for _, name in self.curves if name)
        names = [name for name in sets if shareable_name(name) != name]
        if not names:
            return text
        cut = dict(zip(names, distinct(list(map(shareable_name, names))), strict=True))
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(pattern, lambda match: cut[match[0]], text)

    def add(self, row: JsonRow) -> None:
        if row["split"] == "train":
            self._add_training(row)
        else:
            self._add_validation(row)

    def _add_training(self, row: JsonRow) -> None:
        self.last = row
        for key in self.totals:
            self.totals[key] += row[key]
        values = {key: row.get(key) for key in _TRAINING_CURVES}
        if row["seconds"]:
            values["speed"] = row["audio_seconds"] / row["seconds"]
            values["wait"] = 100 * row["data_wait_seconds"] / row["seconds"]
        self._extend_curves("", row["step"], values)

    def _add_validation(self, row: JsonRow) -> None:
        row = migrations.validation_row(row, self.metric)
        name = row["set"]
        values = {"valid_loss": row["loss"], "valid_reward": row.get("reward")}
        self._extend_curves(name, row["step"], values | {rate: row.get(rate) for rate in RATES})
        self._by_telling_rates[tuple(telling_rates(row))] = row
        if row["step"] == 0:  # the starting weights are not ranked
            return
        score = ranking_score(row, self.metric)
        best_score = self.best.get(name, {}).get("score", math.inf)
        if score is not None and score <= best_score:
            self.best[name] = row | {"score": score}

    def _extend_curves(self, valid_set: str, step: int, values: dict[str, Any]) -> None:
        for quantity, value in values.items():
            if value is not None:
                self.curves[quantity, valid_set].add(step, value)


def labels_of(runs: Sequence[RunLog]) -> list[str]:
    """What a page calls each run: its folder's own name, with a number if that does not tell it from the others."""
    return distinct([_folder_name(run) for run in runs])


def _folder_name(run: RunLog) -> str:
    name = Path(run.name).resolve().name
    from_a_sweep = re.fullmatch(r".*=.*-([0-9a-f]{8})", name)  # of values that are no safe names, such as paths
    if from_a_sweep:
        return f"run {from_a_sweep[1]}"
    return name


def read_run(name: str) -> RunLog:
    folder = Path(name)
    if not ((folder / METRICS).exists() and (folder / CONFIG).exists()):
        raise UserError(f"{name} has no {METRICS} and {CONFIG}. Name a run folder in which training has begun.")
    try:
        settings = flatten(yaml.safe_load((folder / CONFIG).read_bytes()))
        diagnosis = {}
        if (folder / DIAGNOSIS).exists() and not is_blanked(folder / DIAGNOSIS):
            diagnosis = read_json(folder / DIAGNOSIS)
        result = read_result(folder)
        if not result:
            result = {"state": "finished" if (folder / FINAL).exists() else "unfinished"}
        log = RunLog(name, settings, result, list(read_rows(folder / EVENTS)), diagnosis)
        damaged: list[int] = []
        for row in read_rows(folder / METRICS, damaged):
            log.add(row)
        if damaged:
            logger.warning("Line %d of %s is damaged and is left out.", damaged[0], folder / METRICS)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"The log or config in {name} is damaged: {error!r}") from error
    return log
