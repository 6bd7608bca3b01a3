"""Scores one system or compares two, and formats the result as JSON or text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import PLAIN, UNITS, Pair, align, count_all, percentage, totals
from asr_train.scoring.statistics import interval, paired_p_value
from asr_train.storage.id_lines import written_id
from asr_train.storage.outputs import Kind

Result = dict[str, Any]
SIGNIFICANT = 0.05  # the p-value below which a difference is not taken for chance
ALIGNMENTS = Kind("a file of alignments", rb"[^\n]*\nref:[^\n]*\nhyp:")


def score(pairs: Sequence[Pair], normaliser: str, groups: Sequence[str] = ("speaker", "corpus")) -> Result:
    counts = count_all(pairs)

    def of(places: list[int]) -> Result:
        tables = {rate: table[places] for rate, table in counts.items()}
        intervals = {f"{rate}_interval": interval(table[:, :3].sum(1), table[:, 3]) for rate, table in tables.items()}
        return totals([pairs[place] for place in places], tables) | intervals

    result = of(list(range(len(pairs)))) | {"normaliser": normaliser}
    result["missing_ids"] = [pair.id for pair in pairs if pair.hypothesis is None]
    for group in groups:
        members = defaultdict(list)
        for place, pair in enumerate(pairs):
            members[getattr(pair, group) or "(unknown)"].append(place)
        result[f"by_{group}"] = {name: of(members[name]) for name in sorted(members) if len(members) > 1}
    return result


def compare(first: Sequence[Pair], second: Sequence[Pair]) -> Result:
    """For each error rate, the second system's minus the first's, in points. Both cover the same utterances."""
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
    edits = "{errors} errors in {words} words: {substitutions} substituted, {deletions} deleted, {insertions} inserted"
    missing = f", {result['missing']} of them missing and scored as empty" if result["missing"] else ""
    lines = [_rates(result), edits.format(**result)]
    if any(rate.startswith(PLAIN) for rate in telling_rates(result)):
        lines.insert(1, f"Without case and punctuation: {_rates(result, PLAIN)}")
    if "hotwords" in result:
        lines.append(_hotwords(result["hotwords"]))
    lines.append(f"{result['utterances']} utterances{missing}; normaliser: {result['normaliser']}")
    for group in ("corpus", "speaker")[: 1 + by_speaker]:
        parts = result[f"by_{group}"].items()
        lines += [f"  {group} {name} ({each['utterances']} utterances): {_rates(each)}" for name, each in parts]
    return "\n".join(lines)


def describe_comparison(comparison: Result) -> str:
    lines = ["Second less first:"]
    for rate in telling_rates(comparison):
        if (test := comparison[rate])["difference"] is not None:
            better = "second" if test["difference"] < 0 else "first"
            verdict = f"the {better} is better" if test["p_value"] < SIGNIFICANT else "this may be chance"
            lines.append(f"  {title(rate)} {describe_test(test)}: {verdict}")
    return "\n".join(lines)


def describe_test(test: Result) -> str:
    return f"{test['difference']:+.2f} points{_span(test['interval'])}, p = {test['p_value']:.2g}"


def extent(result: Result) -> str:
    return f"{counted(result['words'], 'word')} in {counted(result['utterances'], 'utterance')}"


def telling_rates(*results: Result) -> list[str]:
    """WER and CER; the mixed rate if it is not the WER; and the plain rates if they are not the literal ones."""

    def differ(rate: str, other: str) -> bool:
        return any(result.get(rate, result[other]) != result[other] for result in results)

    literal = [rate for rate in UNITS if rate != "mer" or differ("mer", "wer")]
    return literal + [PLAIN + rate for rate in literal if any(differ(PLAIN + each, each) for each in literal)]


def title(rate: str) -> str:
    return f"{'plain ' * rate.startswith(PLAIN)}{rate.removeprefix(PLAIN).upper()}"


def alignment_lines(pair: Pair) -> Iterator[str]:
    columns = []
    for said, heard in align(pair):
        mark = "" if said == heard else "I" if said is None else "D" if heard is None else "S"
        cells = (said or "*", heard or "*", mark)
        columns.append([cell + " " * (max(map(_width, cells)) - _width(cell)) for cell in cells])
    yield f"{written_id(pair.id)}\n"
    for place, label in enumerate(("ref:", "hyp:", "    ")):
        yield " ".join([label, *(column[place] for column in columns)]).rstrip() + "\n"


def _width(text: str) -> int:
    return sum(0 if combining(letter) else 2 if east_asian_width(letter) in "WF" else 1 for letter in text)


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
    rate = found["other_error_rate"]
    bounds = found["other_error_rate_interval"]
    others = "" if rate is None else f"; errors in other words {rate:.2f}%{_span(bounds)}"
    return f"Hotwords: {recall}, {counted(found['false_alarms'], 'false alarm')}{others}"


def _span(bounds: list[float] | None) -> str:
    if bounds:
        return f" (95%: {bounds[0]:.2f} to {bounds[1]:.2f})"
    return ""
