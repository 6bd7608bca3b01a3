"""Whether training has helped: a model before and after it, on the same utterances."""

from collections.abc import Sequence

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import Pair, count_errors
from asr_train.scoring.results import SIGNIFICANT, Result, compare, describe_test, title

# With fewer, only a gain or loss of about a quarter of the errors could show.
ENOUGH_UNITS = 1000
ENOUGH_UTTERANCES = 30
_ADVICE = {
    "worse": "Keep the starting model, or try a lower optim.lr or more data.",
    "too_few_words": f"It takes about {ENOUGH_UNITS:,} words in {ENOUGH_UTTERANCES} utterances to validate on.",
    "no_gain": "Try more data, or more steps.",
}


def judge(before: Sequence[Pair], after: Sequence[Pair]) -> Result:
    """Case and punctuation do not count towards the verdict, but a change in them alone is mentioned."""
    comparison = compare(before, after)
    words = "wer" if comparison["mer"] == comparison["wer"] else "mer"
    rates = [words, "cer"]
    is_plain = all(comparison[f"plain_{rate}"] == comparison[rate] for rate in rates)
    tests = {title(rate if is_plain else f"plain_{rate}"): comparison[f"plain_{rate}"] for rate in rates}
    fell, rose = (" and ".join(name for name, test in tests.items() if _has_moved(test, sign)) for sign in (-1, 1))
    units = int(count_errors(after if words == "wer" else [pair.plain() for pair in after], "mer")[:, 3].sum())
    seems_worse = all((test["difference"] or 0) > 0 for test in tests.values())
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
        size = counted(units, "word") if words == "wer" else f"{units:,} words and characters"
        shown = "The model makes more errors than at the start, but" if seems_worse else "No gain is shown, and"
        verdict = "too_few_words"
        sentence = f"{shown} there are too few words to tell: {size} in {counted(len(after), 'utterance')}."
    else:
        verdict = "no_gain"
        sentence = "Training brought no gain: the difference may be chance."
    if not fell and _has_moved(comparison[words], -1):
        sentence += f" The {title(words)} with case and punctuation did fall."
    changes = [f"{name} {describe_test(test)}" for name, test in tests.items() if test["difference"] is not None]
    return {
        "verdict": verdict,
        "summary": sentence,
        "advice": _ADVICE.get(verdict, ""),
        "changes": changes,
        "comparison": comparison,
    }


def examples(before: Sequence[Pair], after: Sequence[Pair], most: int = 3) -> list[dict[str, str | None]]:
    """Of the transcripts that have changed: the one that gained most, the one that lost most, and some between."""
    one, other = (count_errors([pair.plain() for pair in pairs], "cer")[:, :3].sum(1) for pairs in (before, after))
    order = np.argsort(other - one, kind="stable").tolist()
    changed = [place for place in order if before[place].hypothesis != after[place].hypothesis]
    places = np.linspace(0, len(changed) - 1, min(most, len(changed))).round().astype(int).tolist()
    return [
        {"id": old.id, "said": old.reference, "start": old.hypothesis, "final": new.hypothesis}
        for old, new in ((before[changed[place]], after[changed[place]]) for place in places)
    ]


def _has_moved(test: Result, sign: int) -> bool:
    return bool(test["p_value"] < SIGNIFICANT and sign * (test["difference"] or 0) > 0)
