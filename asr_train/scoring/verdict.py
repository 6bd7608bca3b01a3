"""Judges validations: puts them in order, and says whether training has helped."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import PLAIN, Pair, count_errors
from asr_train.scoring.results import SIGNIFICANT, Result, compare, describe_test, title
from asr_train.storage.files import finite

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
    errors = min(row["plain_cer"] or 0.0, 100) * row["plain_characters"] / 100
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
_ADVICE = {
    "worse": "Keep the starting model, or try a lower optim.lr or more data.",
    "too_few_words": f"It takes about {ENOUGH_UNITS:,} words in {ENOUGH_UTTERANCES} utterances to validate on.",
    "no_gain": "Try more data, or more steps.",
}


def judge(before: Sequence[Pair], after: Sequence[Pair]) -> Result:
    """Gives the verdict. Case and punctuation do not count towards it, but a gain in them alone is mentioned."""
    comparison = compare(before, after)
    word_rate = "wer" if comparison["mer"] == comparison["wer"] else "mer"
    tests = _plain_tests(comparison, [word_rate, "cer"])
    fell = " and ".join(name for name, test in tests.items() if _has_moved(test, -1))
    rose = " and ".join(name for name, test in tests.items() if _has_moved(test, 1))
    units, size = _size(after, word_rate)
    if fell and rose:
        verdict = "mixed"
        sentence = f"The result is mixed: {fell} fell, but {rose} rose."
    elif fell:
        verdict = "better"
        sentence = f"Training helped: {fell} fell by more than chance would explain."
    elif rose:
        verdict = "worse"
        sentence = f"Training made the model worse: {rose} rose by more than chance would explain."
    elif units < ENOUGH_UNITS or len(after) < ENOUGH_UTTERANCES:
        shown = "No gain is shown, and"
        if all((test["difference"] or 0) > 0 for test in tests.values()):
            shown = "The model makes more errors than at the start, but"
        verdict = "too_few_words"
        sentence = f"{shown} there are too few words to tell: {size} in {counted(len(after), 'utterance')}."
    else:
        verdict = "no_gain"
        sentence = "Training brought no gain: the difference may be chance."
    if not fell and _has_moved(comparison[word_rate], -1):
        sentence += f" The {title(word_rate)} with case and punctuation did fall."
    changes = [f"{name} {describe_test(test)}" for name, test in tests.items() if test["difference"] is not None]
    return {
        "verdict": verdict,
        "summary": sentence,
        "advice": _ADVICE.get(verdict, ""),
        "changes": changes,
        "comparison": comparison,
    }


def _plain_tests(comparison: Result, rates: list[str]) -> dict[str, Result]:
    """Returns the tests of these rates without case and punctuation, titled as plain only if that changes them."""
    prefix = PLAIN
    if all(comparison[PLAIN + rate] == comparison[rate] for rate in rates):
        prefix = ""
    return {title(prefix + rate): comparison[PLAIN + rate] for rate in rates}


def _size(pairs: Sequence[Pair], word_rate: str) -> tuple[int, str]:
    """Counts the references' units, and says the count in words."""
    if word_rate == "wer":
        units = int(count_errors(pairs, "mer")[:, 3].sum())
        return units, counted(units, "word")
    units = int(count_errors(map(Pair.plain, pairs), "mer")[:, 3].sum())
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


def _has_moved(test: Result, sign: int) -> bool:
    return bool(test["p_value"] < SIGNIFICANT and sign * (test["difference"] or 0) > 0)
