"""Judges validations: puts them in order, and says whether training has helped."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import PLAIN, Pair, count_errors, totals
from asr_train.scoring.results import Result, compare, describe_test, telling_rates, title
from asr_train.scoring.tally import Tally
from asr_train.scoring.uncertainty import SIGNIFICANT
from asr_train.storage.files import finite
from asr_train.text.languages import language_code
from asr_train.text.normalise import NAMED

Metric = Literal["auto", "wer", "cer", "mer", "plain_wer", "plain_cer", "plain_mer", "loss"]

_LOSS_FLOOR = 0.01  # differences between losses below it mean nothing


def ranking_score(row: Mapping[str, Any], metric: str) -> float | None:
    """Scores a validation, lower being better. None if it cannot be ranked.

    `auto` adds two terms. The square root of a count of errors varies by about 0.5 through chance, whatever the
    count, so it outweighs the loss just where a set has enough errors to tell models apart. The count stops at the
    number of characters, so that output which is all wrong is not worse than none; the loss then decides.
    """
    if metric != "auto":
        return finite(row[metric])
    if row["missing"] == row["utterances"]:
        return None
    errors = min(row["plain_cer"] or 0.0, 100) * row["plain_characters"] / 100
    errors *= row["utterances"] / (row["utterances"] - row["missing"])  # or a lost clip would count as a gain
    score = math.sqrt(errors)
    if row["loss"] is not None:
        score += math.log(max(row["loss"], 0) + _LOSS_FLOOR)
    return finite(score)


def is_about_as_good(score: float, best: float, metric: str) -> bool:
    if metric == "auto":
        return score <= best + 0.25
    return score <= best + 0.01 * abs(best)


# With fewer, only a gain or loss of about a quarter of the errors could show.
ENOUGH_UNITS = 1000
ENOUGH_UTTERANCES = 30
_DONE = {"Training": "trained", "Adapting": "adapted"}
_ADVICE = {
    "worse": "Look for wrong labels with `asr-train audit`, or try a lower optim.lr.",
    "too_few_words": f"A verdict needs about {ENOUGH_UNITS:,} words in {ENOUGH_UTTERANCES} utterances.",
    "no_gain": "Try more data, or more steps.",
}


class Scored(NamedTuple):
    """One model's validation on the set that ranks."""

    row: Mapping[str, Any]
    pairs: Sequence[Pair]

    @property
    def error_rate(self) -> float:
        """The run's one rate. It stops at 100, so that output which is all wrong is not worse than none."""
        rate = self.row[self.row["main_rate"]]
        if rate is None:
            return 100.0
        return min(float(rate), 100.0)

    @property
    def loss(self) -> float:
        loss = finite(self.row["loss"])
        if loss is None:
            return math.inf
        return float(loss)


def beats(model: Scored, start: Scored, metric: str) -> bool:
    """Whether a trained model is to be preferred to its start.

    It must make fewer errors. A lower loss only settles a tie, since it also falls when a model merely takes on the
    habits of the labels. A model that has clearly learnt their case and punctuation may make a few errors more.
    """
    if metric == "loss":
        return model.loss < start.loss
    if model.error_rate < start.error_rate:
        return True
    if model.error_rate == start.error_rate:
        return model.loss < start.loss
    comparison = _compare(start.pairs, model.pairs)
    rate = model.row["main_rate"]
    return _has_moved(comparison[rate.removeprefix(PLAIN)], -1) and not _has_moved(comparison[rate], 1)


def is_clearly_worse(model: Scored, other: Scored) -> bool:
    return _has_moved(_compare(other.pairs, model.pairs)[model.row["main_rate"]], 1)


def judge(before: Sequence[Pair], after: Sequence[Pair], rate: str, choices: int = 1, what: str = "Training") -> Result:
    """Gives the verdict, which rests on `rate` alone.

    `choices` is the number of models among which these same clips chose. The best of many looks good by chance, so a
    gain must be that much less likely (Bonferroni's rule, for one side of a two-sided test).
    """
    comparison = _compare(before, after)
    test = comparison[rate]
    name = _title(rate, before, after)
    scored = [pair for pair in after if pair.hypothesis is not None]
    units, size = _size(scored, rate)
    has_fallen = _has_moved(test, -1, SIGNIFICANT / max(choices / 2, 1))
    if has_fallen and _is_only_spelling(before, after, rate):
        verdict = "no_gain"
        sentence = (
            f"The model has learnt how the labels write numbers and abbreviations, so {name} fell. "
            "Apart from that, no gain is shown."
        )
    elif has_fallen:
        verdict = "better"
        sentence = f"{what} helped: {name} fell by more than chance would explain."
    elif _has_moved(test, 1):
        verdict = "worse"
        sentence = f"{what} made the model worse: {name} rose by more than chance would explain."
    elif units < ENOUGH_UNITS or len(scored) < ENOUGH_UTTERANCES:
        shown = "No gain is shown, and"
        if (test["difference"] or 0) > 0:
            shown = f"The {_DONE[what]} model makes more errors than its start, but"
        verdict = "too_few_words"
        sentence = f"{shown} there are too few words to tell: {size} in {counted(len(scored), 'utterance')}."
    else:
        verdict = "no_gain"
        sentence = f"{what} brought no gain that can be told from chance."
    literal = rate.removeprefix(PLAIN)
    if not has_fallen and _has_moved(test, -1):
        sentence += f" These clips also chose among {choices} models, and the best of so many may look this good."
    elif not has_fallen and _has_moved(comparison[literal], -1):
        sentence += f" The {title(literal)} with case and punctuation did fall."
    changes = []
    if test["difference"] is not None:
        changes.append(f"{name} {describe_test(test)}")
    return {
        "verdict": verdict,
        "summary": sentence,
        "advice": _ADVICE.get(verdict, ""),
        "changes": changes,
        "comparison": comparison,
    }


def _is_only_spelling(before: Sequence[Pair], after: Sequence[Pair], rate: str) -> bool:
    """Whether a plain rate's gain is lost once "5" and "five" are the same word. Only English has rules for that."""
    is_english = all(language_code(pair.language or "") == "en" for pair in after)
    if not (is_english and rate.startswith(PLAIN)):
        return False
    unified = NAMED["english"]

    def alike(pairs: Sequence[Pair]) -> list[Pair]:
        return [
            pair._replace(reference=unified(pair.reference), hypothesis=pair.hypothesis and unified(pair.hypothesis))
            for pair in pairs
        ]

    return not _has_moved(_compare(alike(before), alike(after))[rate], -1)


class KeptChange(NamedTuple):
    """What training has done on speech that the model was to stay good at."""

    is_loss: bool
    sentence: str

    @classmethod
    def of(cls, name: str, before: Sequence[Pair], after: Sequence[Pair], rate: str, is_model_labelled: bool) -> Self:
        """With references that the start has written, every change would count as an error, so none is a loss."""
        test = _compare(before, after)[rate]
        if test["difference"] is None:
            return cls(False, f"{name} could not be scored.")
        shown = _title(rate, before, after)
        change = f"{shown} {describe_test(test)}"
        if is_model_labelled:
            moved = f"{test['difference']:.1f} points of {shown}"
            return cls(False, f"On {name} it has moved by {moved}; only transcripts could tell if for the worse.")
        if _has_moved(test, 1):
            return cls(True, f"It got worse on {name}: {change}.")
        return cls(False, f"No loss is shown on {name}: {change}.")


def _title(rate: str, *systems: Sequence[Pair]) -> str:
    """What a table of these systems' scores calls the rate."""
    return title(telling_rates(*(totals(pairs) | {"main_rate": rate} for pairs in systems))[0])


def _size(pairs: Sequence[Pair], rate: str) -> tuple[int, str]:
    """Counts the references' units, and says the count in words. A character of a script without spaces is one."""
    units = int(count_errors(map(Pair.plain, pairs), "mer")[:, 3].sum())
    if rate.endswith("wer"):
        return units, counted(units, "word")
    return units, f"{units:,} words and characters"


def examples(before: Sequence[Pair], after: Sequence[Pair], most: int = 3) -> list[dict[str, str | None]]:
    """Picks from the transcripts that have changed: the one that gained most, the one that lost most, some between."""
    order = np.argsort(_character_errors(after) - _character_errors(before), kind="stable").tolist()
    changed = [place for place in order if before[place].hypothesis != after[place].hypothesis]
    picked = []
    for rank in np.linspace(0, len(changed) - 1, min(most, len(changed))).round().astype(int):
        old = before[changed[rank]]
        new = after[changed[rank]]
        picked.append({"id": old.id, "said": old.reference, "start": old.hypothesis, "final": new.hypothesis})
    return picked


def _character_errors(pairs: Sequence[Pair]) -> np.ndarray:
    return np.asarray(count_errors(map(Pair.plain, pairs), "cer")[:, :3].sum(1))


def _compare(before: Sequence[Pair], after: Sequence[Pair]) -> Result:
    """Goes clip by clip. A set that is held out of a small corpus has too few speakers to tell of others."""
    return compare(Tally.of(before, generalises=False), Tally.of(after, generalises=False))


def _has_moved(test: Result, sign: int, significant: float = SIGNIFICANT) -> bool:
    return bool(test["p_value"] < significant and sign * (test["difference"] or 0) > 0)
