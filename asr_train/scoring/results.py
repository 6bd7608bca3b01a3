"""Scores one system or compares two, and formats the result as JSON or text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any
from unicodedata import category, east_asian_width

import numpy as np

from asr_train.core.errors import counted
from asr_train.scoring.error_rates import (
    PLAIN,
    UNITS,
    Pair,
    align,
    count_all,
    errors_by_unit,
    interval,
    paired_p_value,
    totals,
)
from asr_train.scoring.segments import Groups, segment_counts
from asr_train.storage.id_lines import written_id
from asr_train.storage.outputs import Kind
from asr_train.text.normalise import plain_text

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
    references = [plain_text(pair.reference, pair.language) for pair in pairs]
    lengths = {rate: sum(len(split(text)) for text in references) for rate, split in UNITS.items()}
    if lengths["wer"] >= _NEARLY_ALL * lengths["mer"]:
        return PLAIN + "wer"
    if lengths["mer"] >= _NEARLY_ALL * lengths["cer"]:
        return PLAIN + "cer"
    return PLAIN + "mer"


def score(
    pairs: Sequence[Pair], normaliser: str, groups: Sequence[str] = ("speaker", "corpus"), metric: str = "auto"
) -> Result:
    """Gives all rates with their intervals, for the whole and for each member of `groups`, which are pairs' fields."""
    counts = count_all(pairs)
    chosen_rate = main_rate(pairs, metric)

    def score_part(places: list[int]) -> Result:
        part = [pairs[place] for place in places]
        tables = {rate: table[places] for rate, table in counts.items()}
        scores = {"main_rate": chosen_rate} | totals(part, tables)
        for rate in tables:
            errors, lengths = segments_of([part], [tables], rate).T
            scores[f"{rate}_interval"] = interval(errors, lengths)
        return scores

    result = score_part(list(range(len(pairs))))
    result["normaliser"] = normaliser
    result["complete"] = not result["missing"]
    result["missing_ids"] = [pair.id for pair in pairs if pair.hypothesis is None]
    for group in groups:
        members = defaultdict(list)
        for place, pair in enumerate(pairs):
            members[getattr(pair, group) or "(unknown)"].append(place)
        result[f"by_{group}"] = {}
        if len(members) > 1:
            result[f"by_{group}"] = {name: score_part(members[name]) for name in sorted(members)}
    return result


def compare(first: Sequence[Pair], second: Sequence[Pair], groups: Groups | None = None) -> Result:
    """Gives, for each rate, the second system's minus the first's, in points, on the utterances that both have.

    Both list the same utterances. `groups` names each one's speaker, or whatever else makes their errors alike.
    """
    shared = [
        one.hypothesis is not None and other.hypothesis is not None for one, other in zip(first, second, strict=True)
    ]
    systems = [list(compress(first, shared)), list(compress(second, shared))]
    if groups is not None:
        groups = list(compress(groups, shared))
    counts = [count_all(system) for system in systems]
    result = {}
    for rate in counts[0]:
        first_errors, second_errors, lengths = segments_of(systems, counts, rate, groups).T
        differences = second_errors - first_errors
        difference = None
        if lengths.any():
            difference = 100 * int(differences.sum()) / int(lengths.sum())
        result[rate] = {
            "difference": difference,
            "interval": interval(differences, lengths, least=-math.inf),
            "p_value": paired_p_value(differences),
        }
    return result


def segments_of(
    systems: Sequence[Sequence[Pair]], counts: Sequence[dict[str, np.ndarray]], rate: str, groups: Groups | None = None
) -> np.ndarray:
    """Returns [segments, systems + 1]: each system's errors and the length. `counts` has each one's `count_all`."""

    def by_unit(place: int) -> np.ndarray:
        errors = [errors_by_unit(system[place], rate) for system in systems]
        return np.column_stack([*errors, np.ones_like(errors[0])])

    by_utterance = np.column_stack([*(tables[rate][:, :3].sum(1) for tables in counts), counts[0][rate][:, 3]])
    return segment_counts(by_utterance, counts[0][PLAIN + "mer"][:, 3], by_unit, groups)


def describe(result: Result, by_speaker: bool = False) -> str:
    lines = _rate_lines(result)
    edits = "{errors} errors in {words} words: {substitutions} substituted, {deletions} deleted, {insertions} inserted"
    lines.append(edits.format(**result))
    if "hotwords" in result:
        lines.append(_hotwords(result["hotwords"]))
    lines.append(f"{_utterances(result)}; normaliser: {result['normaliser']}")
    lines += _group_lines(result, "corpus")
    if by_speaker:
        lines += _group_lines(result, "speaker")
    if result["missing"]:
        lines.append(incompleteness(result))
    return "\n".join(lines)


def _rate_lines(result: Result) -> list[str]:
    """Gives the rates in one line, or in two if case and punctuation matter. The main rate begins the first."""
    rates = telling_rates(result)
    plain = [rate for rate in rates if rate.startswith(PLAIN)]
    literal = [rate for rate in rates if rate not in plain]
    if not plain:
        return [_rates(result, literal)]
    without = f"Without case and punctuation: {_rates(result, plain).replace('plain ', '')}"
    if rates[0] in plain:
        return [without, f"With them: {_rates(result, literal)}"]
    return [_rates(result, literal), without]


def _group_lines(result: Result, group: str) -> list[str]:
    parts = result[f"by_{group}"]
    rates = brief_rates(result, *parts.values())
    return [f"  {group} {name} ({_utterances(part)}): {_rates(part, rates)}" for name, part in parts.items()]


def incompleteness(result: Result) -> str:
    """Says in a sentence of how much a score is, if it is not of all that was given. Otherwise it is empty."""
    if not result["missing"]:
        return ""
    return f"The score is incomplete: it is of {_utterances(result)}. The others count towards no rate."


def _utterances(result: Result) -> str:
    given = counted(result["utterances"], "utterance")
    if result.get("missing"):
        return f"{result['utterances'] - result['missing']:,} of {given}"
    return given


def describe_comparison(comparison: Result, main: str) -> str:
    lines = ["Second less first:"]
    for rate in telling_rates(comparison | {"main_rate": main}):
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
    return f"{counted(result['words'], 'word')} in {_utterances(result)}"


def telling_rates(*results: Result) -> list[str]:
    """Names the rates worth showing: WER and CER, and the mixed and the plain rates where they are not the same.

    The results' main rate comes first, under its literal name if case and punctuation change nothing. If they
    do, but a validation's references have neither, its literal rates only count the model's style and are left out.
    """

    def differ(rate: str, other: str) -> bool:
        return any(result.get(rate, result[other]) != result[other] for result in results)

    main = [result["main_rate"] for result in results if "main_rate" in result]
    rates = ["wer", "cer"]
    if differ("mer", "wer") or any(rate.endswith("mer") for rate in main):
        rates.append("mer")
    plain = [PLAIN + rate for rate in rates]
    if not any(map(differ, plain, rates)):
        main = [rate.removeprefix(PLAIN) for rate in main]
    elif all(result.get("plain_references") for result in results):
        rates = plain
    else:
        rates += plain
    return list(dict.fromkeys(main + rates))


def brief_rates(*results: Result) -> list[str]:
    """Names the main rate, and the telling ones of its kind, plain or literal."""
    rates = telling_rates(*results)
    return [rate for rate in rates if rate.startswith(PLAIN) == rates[0].startswith(PLAIN)]


def title(rate: str) -> str:
    if rate.startswith(PLAIN):
        return f"plain {rate.removeprefix(PLAIN).upper()}"
    return rate.upper()


def alignment_lines(pairs: Sequence[Pair]) -> Iterator[str]:
    """Yields four lines for each pair: its ID, its two texts in columns, and a letter under each error."""
    for pair in pairs:
        if pair.hypothesis is None:
            continue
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
    visible = [each for each in text if category(each) not in ("Mn", "Me", "Cf")]
    wide = [each for each in visible if east_asian_width(each) in "WF"]
    return len(visible) + len(wide)


def _rates(result: Result, rates: list[str]) -> str:
    if result["missing"] == result["utterances"]:
        return "no error rate, since nothing was transcribed"
    shown = [rate for rate in rates if result[rate] is not None]
    if not shown:
        return "no error rate, since the references are empty"
    return ", ".join(f"{title(rate)} {result[rate]:.2f}%{_span(result[f'{rate}_interval'])}" for rate in shown)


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
