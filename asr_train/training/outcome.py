"""What a finished run has achieved: its part of result.json, and that part as a table and as text."""

from typing import Any

from asr_train.core.terminal import aligned, quoted, rounded
from asr_train.scoring import verdict
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.results import extent, score, telling_rates, title
from asr_train.storage.jsonl import finite
from asr_train.training.final_choice import Choice
from asr_train.training.history import ValidationHistory
from asr_train.training.progress import Progress

Outcome = dict[str, Any]


def outcome_of(choice: Choice, history: ValidationHistory, progress: Progress) -> Outcome:
    steps, validation = choice.chosen
    if validation is None:
        return {"chosen": steps}
    ranking = validation.ranking
    position = progress.position
    at_the_end = {"split": "valid", "step": position.step, "epoch": position.epoch - (position.step_in_epoch == 0)}
    sets = {each.row["set"]: {"final": at_the_end | each.row} for each in validation.sets}
    for name, row in zip(sets, history.start.get("rows", ()), strict=False):  # by place: a set may have been renamed
        sets[name]["start"] = {"split": "valid", "step": 0, "epoch": 0} | row
    own = sets.pop(ranking.row["set"])
    own["final"] |= _intervals(ranking.pairs)
    outcome: Outcome = {"chosen": steps, "chosen_as": choice.name, "validated_on": ranking.title, **own}
    outcome["candidates"] = {
        name: {"steps": each.steps, **each.validation.ranking.row}
        for name, each in choice.candidates.items()
        if each.validation
    }
    if history.start:
        before = history.pairs_at_the_start(ranking.pairs)
        outcome["start"] |= _intervals(before)
        outcome |= verdict.judge(before, ranking.pairs) | {"examples": verdict.examples(before, ranking.pairs)}
        if history.start["decoding"] != history.decoding:
            outcome["summary"] += " The start was decoded with other settings."
    return finite(outcome | ({"other_sets": sets} if sets else {}))


def table(outcome: Outcome) -> list[list[str]]:
    """A header, and a row for the start and for each different candidate. The chosen one comes last."""
    rows = {"start": outcome["start"]} if "start" in outcome else {}
    others = {_describe(each["steps"]): each for each in outcome["candidates"].values()}
    del others[chosen := _describe(outcome["chosen"])]
    rows |= dict(reversed(others.items())) | {f"final/: {chosen}": outcome["final"]}
    for name, pair in outcome.get("other_sets", {}).items():
        rows |= {
            f"{label} on {name}": pair[key] for key, label in (("start", "start"), ("final", "final/")) if key in pair
        }
    rates = telling_rates(*rows.values())
    cells = [[name, *(rounded(row[key]) for key in ("loss", *rates))] for name, row in rows.items()]
    return [["", "loss", *map(title, rates)], *cells]


def heading(outcome: Outcome) -> str:
    return f"Validation on {outcome['validated_on']}, with {extent(outcome['final'])}"


def as_text(outcome: Outcome) -> str:
    lines = [f"{heading(outcome)}:", *(f"  {line}" for line in aligned(table(outcome)))]
    for example in outcome.get("examples", ()):
        lines += ["", *(f"  {key + ':':6} {quoted(example[key])}" for key in ("said", "start", "final"))]
    if "verdict" in outcome:
        lines += ["", *(f"Change in {each}" for each in outcome["changes"]), outcome["summary"], outcome["advice"]]
    return "\n".join(lines).rstrip()


def _intervals(pairs: list[Pair]) -> Outcome:
    return {key: value for key, value in score(pairs, "", groups=()).items() if key.endswith("_interval")}


def _describe(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    return f"average of {len(steps)} checkpoints"
