"""Scores several systems on one set, each against the first."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asr_train.scoring import results
from asr_train.scoring.changes import errors_by_kind, what_changed
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.groups import Group
from asr_train.scoring.hotwords import score_hotwords
from asr_train.scoring.results import Result
from asr_train.scoring.tally import Tally
from asr_train.scoring.uncertainty import SIGNIFICANT, Difference, allowing_for_their_number
from asr_train.text.normalise import Normaliser, name_of


class Entrant(NamedTuple):
    facts: dict[str, Any]  # which begin its result
    pairs: Sequence[Pair]
    as_written: Sequence[Pair]  # the same, with their case and punctuation whatever the normaliser


def compare_on_set(
    entrants: Sequence[Entrant],
    normaliser: Normaliser,
    fields: Sequence[str],
    groups: Mapping[str, Group],
    glossary: Sequence[str],
) -> list[Result]:
    """Gives each entrant's result: that of `results.score`, and for all but the first how it differs from the first."""
    tallies = [Tally.of(entrant.pairs) for entrant in entrants]
    found = []
    for entrant, tally in zip(entrants, tallies, strict=True):
        result = entrant.facts | results.score(tally, name_of(normaliser), fields, by=groups)
        result["errors_by_kind"] = errors_by_kind(entrant.as_written)
        hotwords = (result.get("decoding") or {}).get("hotwords")
        for key, phrases in (("hotwords", hotwords), ("glossary", glossary)):
            if phrases:
                result[key] = score_hotwords(entrant.pairs, phrases, normaliser)
        found.append(result)
    rate = found[0]["main_rate"]
    for result, tally in zip(found[1:], tallies[1:], strict=True):
        result["comparison"] = results.compare(tallies[0], tally)
        result["writes_the_same"] = tally.pairs == tallies[0].pairs
        result["changes"] = what_changed(tallies[0].pairs, tally.pairs)
        for name, group in groups.items():
            difference = tally.part(group.places).minus(tallies[0].part(group.places), rate)
            result["by"][name]["comparison"] = {rate: difference._asdict()}
        _judge(list(result.get("by", {}).values()), rate)
    _judge(found[1:], rate)
    _mark_the_best(found, tallies, rate)
    return found


def _judge(family: Sequence[Result], rate: str) -> None:
    """Gives each result its verdict, and a p-value that allows for the number of them."""
    tests = [result["comparison"][rate] for result in family]
    p_values = allowing_for_their_number([test["p_value"] for test in tests])
    for result, test, p_value in zip(family, tests, p_values, strict=True):
        result["p_value"] = p_value
        if p_value >= SIGNIFICANT:
            result["verdict"] = "tie"
        elif test["difference"] < 0:
            result["verdict"] = "better"
        else:
            result["verdict"] = "worse"


def _mark_the_best(found: Sequence[Result], tallies: Sequence[Tally], rate: str) -> None:
    """Tells the system with the fewest errors which of the others, by their places, it is not shown to beat."""
    if len(found) < 3 or len({tuple(result["missing_ids"]) for result in found}) > 1 or found[0][rate] is None:
        return
    best = min(range(len(found)), key=lambda place: found[place][rate])
    others = [place for place in range(len(found)) if place != best]
    tests: list[Difference] = [tallies[best].minus(tallies[place], rate) for place in others]
    p_values = allowing_for_their_number([test.p_value for test in tests])
    found[best]["ties_with"] = [place for place, p in zip(others, p_values, strict=True) if p >= SIGNIFICANT]
