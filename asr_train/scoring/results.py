"""Scores one system or compares two, and formats the result as JSON or text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unicodedata import category, east_asian_width

from asr_train.core.errors import counted
from asr_train.core.terminal import printable
from asr_train.scoring.error_rates import PLAIN, RATES, UNITS, Pair, align
from asr_train.scoring.groups import Group, groups_of_field
from asr_train.scoring.segments import FEWEST_SOURCES
from asr_train.scoring.tally import Tally
from asr_train.scoring.uncertainty import SIGNIFICANT
from asr_train.storage.id_lines import written_id
from asr_train.storage.outputs import Kind
from asr_train.text.normalise import plain_text

Result = dict[str, Any]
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
    pairs: Sequence[Pair] | Tally,
    normaliser: str,
    fields: Sequence[str] = ("speaker", "corpus"),
    metric: str = "auto",
    by: Mapping[str, Group] | None = None,
) -> Result:
    """Gives all rates with their intervals: for the whole, for each value of the pairs' `fields`, and for `by`."""
    tally = pairs if isinstance(pairs, Tally) else Tally.of(pairs)
    named_rate = {"main_rate": main_rate(tally.pairs, metric)}
    result: Result = named_rate | tally.scores()
    result["resampled"] = tally.segmentation.as_json()
    result["normaliser"] = normaliser
    result["complete"] = not result["missing"]
    result["missing_ids"] = [pair.id for pair in tally.pairs if pair.hypothesis is None]
    for field in fields:
        members = groups_of_field(tally.pairs, field)
        result[f"by_{field}"] = {}
        if len(members) > 1:
            result[f"by_{field}"] = {name: named_rate | tally.part(each).scores() for name, each in members.items()}
    if by:
        result["by"] = {}
        for name, group in by.items():
            labels = {"column": group.column, "value": group.value}
            part = tally.part(group.places)
            result["by"][name] = labels | named_rate | part.scores() | {"resampled": part.segmentation.as_json()}
    return result


def compare(first: Tally, second: Tally) -> Result:
    """Gives, for each rate, the second system's minus the first's, in points, on the utterances that both have."""
    first, second = first.shared_with(second)
    return {rate: second.minus(first, rate)._asdict() for rate in RATES}


def describe(result: Result, by_speaker: bool = False) -> str:
    lines = _rate_lines(result)
    edits = "{errors} errors in {words} words: {substitutions} substituted, {deletions} deleted, {insertions} inserted"
    lines.append(edits.format(**result))
    if "hotwords" in result:
        lines.append(_hotwords(result["hotwords"]))
    if "word_delay" in result:
        delay = "Delay of words, without computing time: median {median:.2f} s, 95th percentile {p95:.2f} s"
        lines.append(delay.format(**result["word_delay"]))
    lines.append(f"{_utterances(result)}; normaliser: {result['normaliser']}")
    lines += _group_lines(result, {f"corpus {name}": part for name, part in result["by_corpus"].items()})
    if by_speaker:
        lines += _group_lines(result, {f"speaker {name}": part for name, part in result["by_speaker"].items()})
    lines += _group_lines(result, {f"{part['column']} {part['value']}": part for part in result.get("by", {}).values()})
    if reach(result):
        lines.append(reach(result))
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


def _group_lines(result: Result, parts: Mapping[str, Result]) -> list[str]:
    rates = brief_rates(result, *parts.values())
    return [f"  {printable(name)} ({_utterances(part)}): {_rates(part, rates)}" for name, part in parts.items()]


def only_for(result: Result) -> str:
    """Names the speakers or recordings that its figures are limited to, if they are too few to tell of others."""
    resampled = result["resampled"]
    if resampled["generalises"] or resampled["unit"] == "clip" or not resampled["count"]:
        return ""
    if resampled["count"] == 1:
        return f"for this {resampled['unit']}"
    return f"for these {counted(resampled['count'], resampled['unit'])}"


def reach(result: Result) -> str:
    """Says in a sentence what the intervals do not tell of, if the speakers or recordings are too few for that."""
    if not only_for(result):
        return ""
    resampled = result["resampled"]
    unit = resampled["unit"]
    cause = f"With {counted(resampled['count'], unit)}"
    if resampled["count"] >= FEWEST_SOURCES:
        cause = f"As one {unit} has most of the words"
    return f"{cause}, the intervals tell of more speech like this, and not of other {unit}s."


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
    return f"{test['difference']:+.2f} points{span(test['interval'])}, p = {test['p_value']:.2g}"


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
    return ", ".join(f"{title(rate)} {result[rate]:.2f}%{span(result[f'{rate}_interval'])}" for rate in shown)


def _hotwords(found: Result) -> str:
    recall = "none is in the references"
    if found["occurrences"]:
        recall = "recall {recall:.1f}% ({misses} of {occurrences} missed)".format(**found)
    line = f"Hotwords: {recall}, {counted(found['false_alarms'], 'false alarm')}"
    if found["other_error_rate"] is not None:
        line += f"; errors in other words {found['other_error_rate']:.2f}%{span(found['other_error_rate_interval'])}"
    return line


def span(bounds: list[float] | None) -> str:
    if bounds:
        return f" (95%: {bounds[0]:.2f} to {bounds[1]:.2f})"
    return ""
