"""Scores one system or compares two, and formats the result as JSON or text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import (
    PLAIN,
    UNITS,
    Pair,
    align,
    count_all,
    interval,
    paired_p_value,
    percentage,
    totals,
)
from asr_train.storage.id_lines import written_id
from asr_train.storage.outputs import Kind
from asr_train.text.normalise import NAMED

Result = dict[str, Any]
SIGNIFICANT = 0.05  # the p-value below which a difference is not taken for chance
ALIGNMENTS = Kind("a file of alignments", rb"[^\n]*\nref:[^\n]*\nhyp:")
_NEARLY_ALL = 0.95


def main_rate(pairs: Sequence[Pair], metric: str = "auto") -> str:
    """Names the one rate that ranks and judges models on these references. The hypotheses have no say in it.

    It is `metric` if that is a rate. Otherwise it ignores case and punctuation, and counts words in scripts with
    spaces, characters in those without, and each in its own script where the references mix them.
    """
    if metric.removeprefix(PLAIN) in UNITS:
        return metric
    references = [NAMED["basic"](pair.reference, pair.language) for pair in pairs]
    lengths = {rate: sum(len(split(text)) for text in references) for rate, split in UNITS.items()}
    if lengths["wer"] >= _NEARLY_ALL * lengths["mer"]:
        return PLAIN + "wer"
    if lengths["mer"] >= _NEARLY_ALL * lengths["cer"]:
        return PLAIN + "cer"
    return PLAIN + "mer"


def score(pairs: Sequence[Pair], normaliser: str, groups: Sequence[str] = ("speaker", "corpus")) -> Result:
    """Gives all rates with their intervals, for the whole and for each member of `groups`, which are pairs' fields."""
    counts = count_all(pairs)

    def score_part(places: list[int]) -> Result:
        tables = {rate: table[places] for rate, table in counts.items()}
        intervals = {f"{rate}_interval": interval(table[:, :3].sum(1), table[:, 3]) for rate, table in tables.items()}
        return totals([pairs[place] for place in places], tables) | intervals

    result = score_part(list(range(len(pairs))))
    result["normaliser"] = normaliser
    result["missing_ids"] = [pair.id for pair in pairs if pair.hypothesis is None]
    for group in groups:
        members = defaultdict(list)
        for place, pair in enumerate(pairs):
            members[getattr(pair, group) or "(unknown)"].append(place)
        result[f"by_{group}"] = {}
        if len(members) > 1:
            result[f"by_{group}"] = {name: score_part(members[name]) for name in sorted(members)}
    return result


def compare(first: Sequence[Pair], second: Sequence[Pair]) -> Result:
    """Gives, for each rate, the second system's minus the first's, in points. Both cover the same utterances."""
    result = {}
    others = count_all(second)
    for rate, one in count_all(first).items():
        other = others[rate]
        differences = other[:, :3].sum(1) - one[:, :3].sum(1)
        result[rate] = {
            "difference": percentage(np.c_[other[:, :3] - one[:, :3], one[:, 3]]),
            "interval": interval(differences, one[:, 3]),
            "p_value": paired_p_value(differences),
        }
    return result


def describe(result: Result, by_speaker: bool = False) -> str:
    lines = [_rates(result)]
    if any(rate.startswith(PLAIN) for rate in telling_rates(result)):
        lines.append(f"Without case and punctuation: {_rates(result, PLAIN)}")
    edits = "{errors} errors in {words} words: {substitutions} substituted, {deletions} deleted, {insertions} inserted"
    lines.append(edits.format(**result))
    if "hotwords" in result:
        lines.append(_hotwords(result["hotwords"]))
    utterances = f"{result['utterances']} utterances"
    if result["missing"]:
        utterances += f", {result['missing']} of them missing and scored as empty"
    lines.append(f"{utterances}; normaliser: {result['normaliser']}")
    lines += _group_lines(result, "corpus")
    if by_speaker:
        lines += _group_lines(result, "speaker")
    return "\n".join(lines)


def _group_lines(result: Result, group: str) -> list[str]:
    parts = result[f"by_{group}"]
    return [f"  {group} {name} ({part['utterances']} utterances): {_rates(part)}" for name, part in parts.items()]


def describe_comparison(comparison: Result) -> str:
    lines = ["Second less first:"]
    for rate in telling_rates(comparison):
        test = comparison[rate]
        if test["difference"] is None:
            continue
        if test["p_value"] >= SIGNIFICANT:
            verdict = "this may be chance"
        elif test["difference"] < 0:
            verdict = "the second is better"
        else:
            verdict = "the first is better"
        lines.append(f"  {title(rate)} {describe_test(test)}: {verdict}")
    return "\n".join(lines)


def describe_test(test: Result) -> str:
    return f"{test['difference']:+.2f} points{_span(test['interval'])}, p = {test['p_value']:.2g}"


def extent(result: Result) -> str:
    return f"{counted(result['words'], 'word')} in {counted(result['utterances'], 'utterance')}"


def telling_rates(*results: Result) -> list[str]:
    """Names the rates worth showing: WER and CER, and the mixed and the plain rates where they are not the same."""

    def differ(rate: str, other: str) -> bool:
        return any(result.get(rate, result[other]) != result[other] for result in results)

    literal = ["wer", "cer"]
    if differ("mer", "wer"):
        literal.append("mer")
    if any(differ(PLAIN + rate, rate) for rate in literal):
        return literal + [PLAIN + rate for rate in literal]
    return literal


def title(rate: str) -> str:
    if rate.startswith(PLAIN):
        return f"plain {rate.removeprefix(PLAIN).upper()}"
    return rate.upper()


def alignment_lines(pairs: Sequence[Pair]) -> Iterator[str]:
    """Yields four lines for each pair: its ID, its two texts in columns, and a letter under each error."""
    for pair in pairs:
        columns = []
        for reference, hypothesis in align(pair):
            cells = [reference or "*", hypothesis or "*", _edit_letter(reference, hypothesis)]
            width = max(map(display_width, cells))
            columns.append([cell + " " * (width - display_width(cell)) for cell in cells])
        yield f"{written_id(pair.id)}\n"
        for place, label in enumerate(["ref:", "hyp:", "    "]):
            cells = [label] + [column[place] for column in columns]
            yield " ".join(cells).rstrip() + "\n"


def _edit_letter(reference: str | None, hypothesis: str | None) -> str:
    if reference == hypothesis:
        return ""
    if reference is None:
        return "I"
    if hypothesis is None:
        return "D"
    return "S"


def display_width(text: str) -> int:
    """Counts the columns that a text takes on a screen: two for a Chinese character, and none for an accent."""
    visible = [each for each in text if not combining(each)]
    wide = [each for each in visible if east_asian_width(each) in "WF"]
    return len(visible) + len(wide)


def _rates(result: Result, kind: str = "") -> str:
    if result[f"{kind}wer"] is None:
        return "no error rate, since the references are empty"
    shown = [rate for rate in telling_rates(result) if rate in UNITS]
    return ", ".join(
        f"{rate.upper()} {result[kind + rate]:.2f}%{_span(result[f'{kind}{rate}_interval'])}" for rate in shown
    )


def _hotwords(found: Result) -> str:
    recall = "none is in the references"
    if found["occurrences"]:
        recall = "recall {recall:.1f}% ({misses} of {occurrences} missed)".format(**found)
    line = f"Hotwords: {recall}, {counted(found['false_alarms'], 'false alarm')}"
    if found["other_error_rate"] is not None:
        line += f"; errors in other words {found['other_error_rate']:.2f}%{_span(found['other_error_rate_interval'])}"
    return line


def _span(bounds: list[float] | None) -> str:
    if bounds:
        return f" (95%: {bounds[0]:.2f} to {bounds[1]:.2f})"
    return ""
