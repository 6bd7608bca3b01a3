"""Writes the run's report and `audit`'s page. Their templates escape all users' text, and show no local path."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from rapidfuzz.distance import LCSseq

from asr_train.core.utterance import Utterance
from asr_train.report import charts
from asr_train.report.clips import ClipFolder, embedded_clip
from asr_train.report.run_log import MOST_EVENTS, RunLog, labels_of
from asr_train.report.templates import template
from asr_train.scoring import results
from asr_train.storage.outputs import Kind, OutputFile
from asr_train.storage.shareable import last_name, shareable_settings
from asr_train.storage.writing import writing
from asr_train.text.scripts import romanised, word_spans
from asr_train.training import outcome

PAGE = Kind("a report", rb"<!doctype html>\n.*?: training report</title>", is_marked=True)
AUDIT_PAGE = Kind(
    "a page of doubtful transcripts", rb"<!doctype html>\n.*?: doubtful transcripts</title>", is_marked=True
)
MOST_AUDITED = 50  # utterances on the page
_MOST_AUDITED_SECONDS = 30.0

# A page that is opened from a disk may not read the files beside it, but it may run them.
_SCRIPT = PurePosixPath("report-private/errors.js")
_SCRIPT_START = "// The transcripts that the training report shows.\n"
_SCRIPT_KIND = Kind("a report's transcripts", _SCRIPT_START.encode(), is_marked=True)


def write_shareable(page: OutputFile, runs: Sequence[RunLog], with_audio: bool = True) -> None:
    """Writes a report that holds no recording and no transcript, and shows those of a folder beside it."""
    script = page.path.parent / _SCRIPT
    with writing(script.parent):
        script.parent.mkdir(exist_ok=True)
    clips = ClipFolder(script.parent)
    parts = _speech(runs, clips.add if with_audio else None)
    lines = [f'document.getElementById("{key}").innerHTML = {json.dumps(html)};\n' for key, html in parts.items()]
    OutputFile(script, _SCRIPT_KIND).write([_SCRIPT_START, *lines])
    clips.remove_others()
    page.write([_render(runs, script=_SCRIPT)])


def write_whole(page: OutputFile, runs: Sequence[RunLog], with_audio: bool = True) -> None:
    """Writes a report as one file, with the transcripts and recordings in it."""
    page.write([_render(runs, speech=_speech(runs, embedded_clip if with_audio else None))])


def _speech(runs: Sequence[RunLog], audio: Callable[[Sequence[Any]], str | None] | None) -> dict[str, str]:
    """Returns the HTML that shows transcripts and plays clips, by the ID of its place on the page."""
    macros: Any = template("speech.html").module
    parts = {"errors": macros.errors(runs, labels_of(runs), audio)}
    if len(runs) == 1 and runs[0].result.get("examples"):
        parts["examples"] = macros.examples(runs[0].result)
    return parts


def _render(runs: Sequence[RunLog], speech: dict[str, str] | None = None, script: PurePosixPath | None = None) -> str:
    validations = [row for run in runs for row in run.telling_rows]
    return template("page.html").render(
        runs=runs,
        labels=labels_of(runs),
        charts=charts.inline_charts(runs),
        settings=_shown_settings(runs),
        speech=speech,
        script=script,
        most_events=MOST_EVENTS,
        heading=outcome.heading,
        table=outcome.table,
        shown_rates=results.brief_rates(*validations),
        rate_title=results.title,
        incompleteness=results.incompleteness,
    )


def _shown_settings(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    """Returns each run's value of all settings, or with several runs of those that differ."""
    shareable = [shareable_settings(run.settings) for run in runs]
    shown = {}
    for key in dict.fromkeys(key for settings in shareable for key in settings):
        if len(runs) == 1 or len({str(run.settings.get(key, "")) for run in runs}) > 1:
            shown[key] = [settings.get(key, "") for settings in shareable]
    return shown


def render_audit(name: str, summary: str, limit: float, worst: Sequence[tuple[Utterance, float, str]]) -> str:
    """Makes the page on which to listen to the `worst` utterances, each given with its score and hypothesis."""
    entries = []
    for utterance, score, hypothesis in worst:
        reference = utterance.text or ""
        entry = {
            "id": utterance.id,
            "score": score,
            "audio": embedded_clip(utterance.audio, _MOST_AUDITED_SECONDS),
            "text": _marked(reference, hypothesis),
            "heard": _marked(hypothesis, reference),
        }
        entries.append(entry)
    return template("audit.html").render(name=last_name(name), summary=summary, limit=limit, entries=entries)


def _marked(text: str, other: str) -> list[tuple[str, bool]]:
    """Returns each word with the space after it, and whether the other text lacks it."""
    words = _words(text)
    sounds = [romanised(word) for word in words]
    other_sounds = [romanised(word) for word in _words(other)]
    shared: set[int] = set()
    for block in LCSseq.opcodes(sounds, other_sounds).as_matching_blocks():
        shared.update(range(block.a, block.a + block.size))
    return [(word, bool(sounds[place]) and place not in shared) for place, word in enumerate(words)]


def _words(text: str) -> list[str]:
    starts = [start for start, _ in word_spans(text)]
    return [text[start:end] for start, end in pairwise([*starts, len(text)])]
