"""Writes the page of a comparison: its tables, error against speed, and the clips with every model's transcript."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.core.utterance import AudioRef
from asr_train.report.clips import embedded_clip, linked_clip
from asr_train.report.drawing import colour, inline_chart
from asr_train.report.templates import FOLDER, template
from asr_train.scoring import conclusions
from asr_train.scoring.comparison import Entrant
from asr_train.scoring.error_rates import Pair, align
from asr_train.scoring.groups import Group
from asr_train.scoring.results import Result, title
from asr_train.storage.outputs import Kind, OutputFile
from asr_train.storage.shareable import distinct, shareable_id, shareable_name
from asr_train.text.scripts import join

PAGE = Kind("a page of a comparison", rb"<!doctype html>\n.*?: comparison of models</title>", is_marked=True)

_MOST_EMBEDDED = 200  # clips, so that the page stays small and is soon written
_LONGEST_EMBEDDED = 30.0  # seconds


class ComparedSet(NamedTuple):
    results: Sequence[Result]
    entrants: Sequence[Entrant]
    groups: Mapping[str, Group]
    audio: Sequence[AudioRef]  # of each pair, as are the seconds
    seconds: Sequence[float]


def write(
    page: OutputFile, sets: Sequence[ComparedSet], requirements: Sequence[dict[str, Any]], with_audio: bool
) -> None:
    models = distinct([shareable_name(result["model"]) for result in sets[0].results])
    by_set = [list(map(_renamed, each.results, models)) for each in sets]
    names = [results[0]["set"] for results in by_set]
    outcomes = [each | {"requirement": each["requirement"].replace(each["data"], each["set"])} for each in requirements]
    groups = list(dict.fromkeys(_label(group) for each in sets for group in each.groups.values()))
    clips = [clip for number, each in enumerate(sets) for clip in _clips(number, each, groups)]
    if with_audio:
        _add_audio(clips, sets, page.path.absolute().parent)
    script = (FOLDER / "comparison.js").read_text()
    html = template("comparison.html").render(
        models=models,
        by_set=by_set,
        requirements=[(each["met"], conclusions.requirement_line(each, by_set)) for each in outcomes],
        conclusions=conclusions,
        charts=_charts(by_set),
        data={"models": models, "sets": names, "groups": groups, "clips": clips},
        most_embedded=_MOST_EMBEDDED if with_audio and len(clips) > _MOST_EMBEDDED else None,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page.write([html])


def _renamed(result: Result, model: str) -> Result:
    """The result without local paths."""
    renamed = result | {"model": model}
    if "by" in result:
        renamed["by"] = {key: each | {"value": shareable_id(each["value"])} for key, each in result["by"].items()}
    return renamed


def _label(group: Group) -> str:
    return f"{group.column} {shareable_id(group.value)}"


def _clips(number: int, compared: ComparedSet, group_labels: list[str]) -> list[dict[str, Any]]:
    group_numbers = {label: place for place, label in enumerate(group_labels)}
    clips = []
    for pairs in zip(*(entrant.pairs for entrant in compared.entrants), strict=True):
        said, _ = pairs[0]._replace(hypothesis="").units("plain_mer")
        heard = [None if pair.hypothesis is None else _errors_by_slot(pair) for pair in pairs]
        clip: dict[str, Any] = {"set": number, "id": shareable_id(pairs[0].id), "said": said, "groups": []}
        clip["heard"] = [slots and {slot: join(units) for slot, units in slots.items()} for slots in heard]
        clip["errors"] = [sum(map(len, (slots or {}).values())) for slots in heard]
        clip["disagreement"] = _disagreement([slots for slots in heard if slots is not None])
        clips.append(clip)
    for group in compared.groups.values():
        for place in group.places:
            clips[place]["groups"].append(group_numbers[_label(group)])
    return clips


def _errors_by_slot(pair: Pair) -> dict[int, list[str]]:
    """What was written where that is wrong. Slot 2n + 1 is the reference's unit n, and slot 2n the gap before it."""
    slots: dict[int, list[str]] = {}
    units = 0
    for said, written in align(pair, "plain_mer"):
        if said != written:
            slots.setdefault(2 * units + (said is not None), []).append(written or "")
        units += said is not None
    return slots


def _disagreement(systems: Sequence[dict[int, list[str]]]) -> int:
    """The number of slots in which the models differ from each other, or in which a lone one is wrong."""
    slots = {slot for system in systems for slot in system}
    if len(systems) == 1:
        return len(slots)
    return sum(any(system.get(slot) != systems[0].get(slot) for system in systems) for slot in slots)


def _add_audio(clips: list[dict[str, Any]], sets: Sequence[ComparedSet], folder: Path) -> None:
    """Embeds the clips that are shown first. The others, and long ones, play from their own files if they can."""
    audio = [ref for each in sets for ref in each.audio]
    seconds = [length for each in sets for length in each.seconds]
    order = sorted(range(len(clips)), key=lambda place: -clips[place]["disagreement"])
    for rank, place in enumerate(order):
        if not seconds[place]:
            continue
        address = linked_clip(audio[place], folder)
        if rank < _MOST_EMBEDDED and not (address and seconds[place] > _LONGEST_EMBEDDED):
            address = embedded_clip(audio[place], _LONGEST_EMBEDDED)
        clips[place]["audio"] = address


def _charts(by_set: Sequence[Sequence[Result]]) -> dict[str, str]:
    """Draws each set's error against speed, for the models that were timed."""
    charts: dict[str, str] = {}
    for results in by_set:
        rate = results[0]["main_rate"]
        timed = {place: each for place, each in enumerate(results) if each["audio_seconds_per_second"]}
        timed = {place: each for place, each in timed.items() if each[rate] is not None}
        if not timed:
            continue
        with inline_chart(charts, results[0]["set"]) as axes:
            for place, result in timed.items():
                speed = result["audio_seconds_per_second"]
                axes.plot(speed, result[rate], "o", color=colour(place))
                axes.vlines(speed, *(result[f"{rate}_interval"] or [result[rate]] * 2), color=colour(place))
            axes.margins(0.1)
            axes.set_xlim(left=0)
            axes.set_ylim(bottom=0)
            axes.set(xlabel="Seconds of audio a second", ylabel=f"{title(conclusions.shown_rate(results))} (%)")
            axes.grid(alpha=0.25)
    return charts
