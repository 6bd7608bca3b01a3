"""What a finished run has achieved: its part of result.json, and that part as a table and as text."""

from collections.abc import Sequence
from typing import Any

from asr_train.core.terminal import aligned, quoted, rounded
from asr_train.scoring import verdict
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.results import extent, incompleteness, telling_rates, title
from asr_train.scoring.tally import Tally
from asr_train.storage.files import finite
from asr_train.training.progress import Progress
from asr_train.training.selection import START, Choice
from asr_train.training.validation import ValidationHistory

Outcome = dict[str, Any]

_NOT_MEASURED = "What the model may have forgotten was not measured. data.keep names speech that it must stay good at."


def outcome_of(choice: Choice, history: ValidationHistory, progress: Progress) -> Outcome:
    weights = choice.chosen.weights
    validation = choice.chosen.validation
    if validation is None:
        return {"chosen": weights.steps, "start_share": weights.start_share}
    ranking = validation.ranking
    at_the_end = {"split": "valid", "step": progress.position.step, "epoch": progress.epoch_of_last_step}
    sets = {each.row["set"]: {"final": at_the_end | each.row} for each in validation.sets}
    for name, row in zip(sets, history.start.get("rows", ()), strict=False):  # by place: a set may have been renamed
        sets[name]["start"] = {"split": "valid", "step": 0, "epoch": 0} | row
    own = sets.pop(ranking.row["set"])
    own["final"] |= _intervals(ranking.pairs)
    outcome: Outcome = {"chosen": weights.steps, "chosen_as": choice.name, "start_share": weights.start_share}
    outcome |= {"validated_on": ranking.title, "held_out": not ranking.corpus.trained_on, **own}
    outcome["candidates"] = {
        name: {"steps": each.weights.steps, "start_share": each.weights.start_share, **each.scored.row}
        for name, each in choice.candidates.items()
    }
    if history.start:
        before = history.scored_at_the_start(validation)
        outcome["start"] |= {**before.row, **_intervals(before.pairs)}
        if outcome["held_out"]:
            outcome |= _verdict(choice, before, history)
    if sets:
        outcome["other_sets"] = sets
    return finite(outcome)


def _verdict(choice: Choice, before: verdict.Scored, history: ValidationHistory) -> Outcome:
    after = choice.candidates[choice.judged].scored
    found = verdict.judge(before.pairs, after.pairs, after.row["main_rate"], choice.choices)
    found["examples"] = []
    found["kept"] = []
    if choice.name == START:
        if found["verdict"] == "better":  # only the loss can overrule fewer errors
            found["summary"] += " But checkpoint.metric is the loss."
        found["summary"] += " Nothing that was trained beats the starting model, so final/ holds its weights."
    else:
        found["examples"] = verdict.examples(before.pairs, after.pairs)
        assert choice.chosen.validation
        changes = history.changes_on_kept_sets(choice.chosen.validation)
        found["kept"] = [change.sentence for change in changes] or [_NOT_MEASURED]
    if history.start["decoding"] != history.decoding:
        found["summary"] += " The start was decoded with other settings."
    return found


def table(outcome: Outcome) -> list[list[str]]:
    """A header, and a row for the start and for each different candidate. The chosen one comes last."""
    rows = {}
    if "start" in outcome:
        rows["start"] = outcome["start"]
    chosen = _describe(outcome["chosen"], outcome.get("start_share", 0))
    candidates = {_describe(each["steps"], each.get("start_share", 0)): each for each in outcome["candidates"].values()}
    rows |= {label: row for label, row in reversed(candidates.items()) if label != chosen}
    rows[f"final/: {chosen}"] = outcome["final"]
    for name, scores in outcome.get("other_sets", {}).items():
        if "start" in scores:
            rows[f"start on {name}"] = scores["start"]
        rows[f"final/ on {name}"] = scores["final"]
    rates = telling_rates(*rows.values())
    cells = [[name, *(rounded(row[key]) for key in ("loss", *rates))] for name, row in rows.items()]
    return [["", "loss", *map(title, rates)], *cells]


def heading(outcome: Outcome) -> str:
    return f"Validation on {outcome['validated_on']}, with {extent(outcome['final'])}"


def as_text(outcome: Outcome) -> str:
    lines = [f"{heading(outcome)}:"]
    lines += [f"  {line}" for line in aligned(table(outcome))]
    for example in outcome.get("examples", ()):
        lines.append("")
        lines += [f"  {key + ':':6} {quoted(example[key])}" for key in ("said", "start", "final")]
    lines += filter(None, [incompleteness(outcome["final"])])
    if "verdict" in outcome:
        lines.append("")
        lines += [f"Change in {each}" for each in outcome["changes"]]
        lines += [outcome["summary"], *outcome.get("kept", ()), outcome["advice"]]
    return "\n".join(lines).rstrip()


def _intervals(pairs: Sequence[Pair]) -> Outcome:
    return {key: value for key, value in Tally.of(pairs).scores().items() if key.endswith("_interval")}


def _describe(steps: list[int], start_share: float) -> str:
    """Names a candidate in a few words."""
    trained = [step for step in steps if step]
    if not trained:
        return "the start"
    name = f"step {trained[0]}"
    if len(trained) > 1:
        name = f"average of {len(trained)} checkpoints"
    if start_share:
        name += f" with {start_share:.0%} of the start"
    return name
