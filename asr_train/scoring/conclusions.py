"""Says what a comparison has found, in tables and sentences that the screen, the page and a notebook all show.

Each function takes one set's results, in the order of the models.
"""

from collections.abc import Sequence
from typing import Any

from asr_train.core.errors import counted, some
from asr_train.core.terminal import Table, rough_time, rounded, size
from asr_train.scoring.changes import KINDS
from asr_train.scoring.error_rates import PLAIN
from asr_train.scoring.results import Result, extent, only_for, reach, telling_rates, title

_NONE = "-"
_MOST_TIMES = 100  # as much speech, beyond which nobody would collect it
_NEGLIGIBLE_SHARE = 0.1  # of a rate
_NEGLIGIBLE_POINTS = 0.5
_MOST_CHANGES = 5  # in a sentence


def shown_rate(results: Sequence[Result]) -> str:
    """The main rate, under its literal name if case and punctuation change nothing."""
    return telling_rates(*results)[0]


def main_table(by_set: Sequence[Sequence[Result]]) -> Table:
    rows = [["Set", "Model", "Rate", "%", "95%", "Difference", "95%", "Verdict", "Audio s/s", "Memory", "Size"]]
    for results in by_set:
        rate = results[0]["main_rate"]
        for result in results:
            row = [result["set"], result["model"], title(shown_rate(results)), *_rate_cells(result, rate)]
            row += _difference_cells(result, rate)
            row.append(_or_none(result["audio_seconds_per_second"], "{:.1f}".format))
            row += [_or_none(result[key], size) for key in ("memory_bytes", "size_bytes")]
            rows.append(row)
    if len(by_set[0]) == 1:
        rows = [row[:5] + row[8:] for row in rows]
    return Table(rows, 3)


def group_table(results: Sequence[Result]) -> Table | None:
    if "by" not in results[0]:
        return None
    rate = results[0]["main_rate"]
    rows = [["Group", "Model", "Clips", title(shown_rate(results)), "95%", "Difference", "95%", "Verdict"]]
    for name in results[0]["by"]:
        for result in results:
            group = result["by"][name]
            clips = f"{group['utterances'] - group['missing']:,}"
            figures = _rate_cells(group, rate) + _difference_cells(group, rate)
            rows.append([_label(group), result["model"], clips, *figures])
    if len(results) == 1:
        rows = [row[:5] for row in rows]
    return Table(rows, 2)


def kind_table(results: Sequence[Result]) -> Table:
    """The errors of each kind in a hundred words, and any glossary's figures."""
    kinds = [kind for kind in KINDS if results[0]["errors_by_kind"][kind] is not None]
    rows = [["Errors in 100 words", *map(str.capitalize, kinds)]]
    rows += [[each["model"], *(_or_none(each["errors_by_kind"][kind], rounded) for kind in kinds)] for each in results]
    if "glossary" in results[0]:
        rows[0] += [f"Recall (%) in {counted(results[0]['glossary']['occurrences'], 'use')} of terms", "False alarms"]
        for row, result in zip(rows[1:], results, strict=True):
            row += [_or_none(result["glossary"]["recall"], rounded), str(result["glossary"]["false_alarms"])]
    return Table(rows, 1)


def _rate_cells(result: Result, rate: str) -> list[str]:
    interval = _or_none(result[f"{rate}_interval"], "{0[0]:.1f} to {0[1]:.1f}".format)
    return [_or_none(result[rate], rounded), interval]


def _difference_cells(result: Result, rate: str) -> list[str]:
    if "comparison" not in result:
        return ["", "", ""]
    test = result["comparison"][rate]
    if test["difference"] is None:
        return [_NONE] * 3
    return [f"{test['difference']:+.2f}", _or_none(test["interval"], _signed_span), _verdict(result)]


def _verdict(result: Result) -> str:
    verdict: str = result["verdict"]
    if verdict != "tie":
        verdict = f"{verdict} {only_for(result)}".strip()
    if result["missing"]:
        verdict += ", where it has transcripts"
    return verdict


def _signed_span(interval: Sequence[float]) -> str:
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}"


def _or_none(value: Any, as_text: Any) -> str:
    if value is None:
        return _NONE
    return str(as_text(value))


def _label(group: Result) -> str:
    return f"{group['column']} {group['value']}"


def sentences(results: Sequence[Result]) -> list[str]:
    """What can and what cannot be concluded."""
    found = []
    for result in results[1:]:
        found.append(_against_the_first(result, results))
        found += _worse_groups(result)
    for result in results:
        if "ties_with" in result:
            found.append(_about_the_best(result, results))
        if result["missing"]:
            scored = f"{result['utterances'] - result['missing']:,} of {counted(result['utterances'], 'utterance')}"
            found.append(f"The score of {result['model']} is incomplete: it is of {scored}.")
    if len({tuple(result["missing_ids"]) for result in results}) > 1:
        found.append("Each difference is of the utterances that both models have.")
    return [*found, *filter(None, [reach(results[0])])]


def _against_the_first(result: Result, results: Sequence[Result]) -> str:
    first = results[0]
    rate = result["main_rate"]
    test = result["comparison"][rate]
    if test["difference"] is None:
        return f"{result['model']} cannot be compared with {first['model']}: no utterance was scored for both."
    if result["writes_the_same"]:
        return f"{result['model']} writes the same as {first['model']} for every clip."
    if result["verdict"] == "tie":
        return f"{result['model']} cannot be told from {first['model']}. {_to_settle(result, test, len(results) - 1)}"
    sentence = f"{result['model']} is {result['verdict']} than {first['model']} {only_for(result)}".strip()
    if first[rate] and result["missing_ids"] == first["missing_ids"]:
        fewer = "fewer" if result["verdict"] == "better" else "more"
        return f"{sentence}, with {abs(test['difference']) / first[rate]:.0%} {fewer} errors."
    return f"{sentence}."


def _to_settle(result: Result, test: Result, comparisons: int) -> str:
    if test["interval"] is None:
        return "There is too little speech for any test."
    low, high = test["interval"]
    doubt = f"The difference may be anything from {_signed_span(test['interval'])} points."
    if not low <= 0 <= high:
        doubt = f"Among {comparisons} comparisons, such a difference may be chance."
    times = test["times_the_speech"]
    if times is not None and times <= _MOST_TIMES:
        return f"{doubt} If it is as large as it looks, showing it takes {_speech(result, times)}."
    largest = max(-low, high)
    negligible = max(_NEGLIGIBLE_SHARE * result[result["main_rate"]], _NEGLIGIBLE_POINTS)
    if largest <= negligible:
        return f"They differ by at most about {largest:.1f} points, and more speech would hardly part them."
    times = (largest / negligible) ** 2
    return f"{doubt} Narrowing that to {negligible:.1f} either way takes {_speech(result, times)}."


def _speech(result: Result, times: float) -> str:
    times = float(f"{max(times, 1.5):.2g}")
    amount = f"about {times:,g} times the speech: {rough_time(times * result['audio_seconds'])}"
    resampled = result["resampled"]
    if resampled["generalises"] and resampled["unit"] != "clip":
        amount += f" from {counted(round(times * resampled['count']), resampled['unit'])}"
    return amount


def _worse_groups(result: Result) -> list[str]:
    """Names the groups on which a model is worse, unless it is worse on the whole too."""
    groups = result.get("by", {}).values()
    rate = result["main_rate"]
    worse = [group for group in groups if group["verdict"] == "worse"]
    if not worse or result["verdict"] == "worse":
        return []
    named = []
    for group in worse:
        loss = f"{group['comparison'][rate]['difference']:+.1f} points {only_for(group)}".strip()
        named.append(f"{_label(group)} ({loss})")
    among = counted(len(groups), "group")
    return [f"But it is worse for {some(named)}, by more than chance would explain among {among}."]


def _about_the_best(result: Result, results: Sequence[Result]) -> str:
    others = [results[place]["model"] for place in result["ties_with"]]
    if others:
        return f"{result['model']} makes the fewest errors, but is not shown to be better than {some(others)}."
    return f"{result['model']} is better than each of the others."


def change_lines(results: Sequence[Result]) -> list[str]:
    lines = []
    for result in results[1:]:
        for verb, key in (("mends", "mended"), ("breaks", "broken")):
            changes = [each for each in result["changes"][key][:_MOST_CHANGES] if each["times"] > 1]
            if changes:
                lines.append(f"{result['model']} most often {verb}: {', '.join(map(_change, changes))}")
    return lines


def _change(change: dict[str, Any]) -> str:
    if not change["said"]:
        return f'an added "{change["written"][0]}" x{change["times"]}'
    mistakes = [f'heard as "{text}"' if text else "dropped" for text in change["written"][:2]]
    more = ", ..." if change["written"][2:] else ""
    return f'"{change["said"]}" x{change["times"]} ({", ".join(mistakes)}{more})'


def glossary_lines(results: Sequence[Result]) -> list[str]:
    if "glossary" not in results[0]:
        return []
    lines = []
    for result in results:
        missed = [f'"{term}" x{times}' for term, times in result["glossary"]["missed"].items()]
        if missed:
            lines.append(f"{result['model']} misses {some(missed)}.")
    unsaid = results[0]["glossary"]["unsaid"]
    if unsaid:
        lines.append(f"The set tells nothing of these terms, which nobody says in it: {some(unsaid)}.")
    return lines


def requirement_line(outcome: dict[str, Any], by_set: Sequence[Sequence[Result]]) -> str:
    figure = outcome["figure"]
    start = f"{'Met' if outcome['met'] else 'NOT MET'}: {outcome['requirement']}. On {outcome['set']},"
    if outcome["value"] is None or outcome["limit"] is None:
        return f"{start} {figure} could not be measured."
    line = f"{start} {figure} is {outcome['value']:.2f}, and the limit is {outcome['limit']:.2f}."
    if not outcome["complete"]:
        line += " But not every utterance was scored."
    last = next(results[-1] for results in by_set if results[-1]["data"] == outcome["data"])
    plain = last.get(PLAIN + figure)
    if plain is not None and plain != outcome["value"]:
        line += f" That counts case and punctuation; {PLAIN}{figure} is {plain:.2f}."
    return line


def heading(results: Sequence[Result]) -> str:
    fullest = min(results, key=lambda result: result["missing"])
    size_of_set = extent(fullest)
    resampled = fullest["resampled"]
    if resampled["unit"] != "clip":
        size_of_set += f", from {counted(resampled['count'], resampled['unit'])}"
    return f"{fullest['set']}: {size_of_set}; normaliser: {fullest['normaliser']}"


def summary(by_set: Sequence[Sequence[Result]], requirements: Sequence[dict[str, Any]]) -> list[str | Table | None]:
    """All sentences and tables in the order in which they are shown. An empty sentence parts two paragraphs."""
    parts: list[str | Table | None] = [main_table(by_set)]
    for results in by_set:
        parts += ["", heading(results), *sentences(results), "", group_table(results), "", kind_table(results)]
        parts += ["", *glossary_lines(results), *change_lines(results)]
    return [*parts, "", *(requirement_line(outcome, by_set) for outcome in requirements)]
