"""Fills the templates of the run's report and of `audit`'s page. They escape all users' text, and have no script."""

import base64
import io
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import soundfile
from rapidfuzz.distance import LCSseq
from tqdm import tqdm

from asr_train.audio import reading
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.report import charts
from asr_train.report.run_log import MOST_EVENTS, RunLog
from asr_train.storage.outputs import Kind
from asr_train.text.scripts import romanised, word_spans
from asr_train.training import outcome

PAGE = Kind("a report", rb"<!doctype html>\n.*?: training report</title>", is_marked=True)
AUDIT_PAGE = Kind(
    "a page of doubtful transcripts", rb"<!doctype html>\n.*?: doubtful transcripts</title>", is_marked=True
)
MOST_AUDIO_SECONDS = 20.0
MOST_AUDITED = 50  # utterances on the page
_MOST_AUDITED_SECONDS = 30.0


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["clock"] = tqdm.format_interval
    return environment.from_string(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def render(runs: Sequence[RunLog], with_audio: bool = True) -> str:
    return template("page.html").render(
        runs=runs,
        colour=charts.colour,
        charts=charts.inline_charts(runs),
        settings=_shown_settings(runs),
        audio=audio_address if with_audio else None,
        most_events=MOST_EVENTS,
        heading=outcome.heading,
        table=outcome.table,
    )


def _shown_settings(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    """Returns each run's value of all settings, or with several runs of those that differ."""
    shown = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir"):
        values = [run.settings.get(key, "") for run in runs]
        if len(runs) == 1 or len(set(map(str, values))) > 1:
            shown[key] = values
    return shown


def render_audit(name: str, summary: str, limit: float, worst: Sequence[tuple[Utterance, float, str]]) -> str:
    """Makes the page on which to listen to the `worst` utterances, each given with its score and hypothesis."""
    entries = []
    for utterance, score, hypothesis in worst:
        reference = utterance.text or ""
        entry = {
            "id": utterance.id,
            "score": score,
            "audio": audio_address(utterance.audio, _MOST_AUDITED_SECONDS),
            "text": _marked(reference, hypothesis),
            "heard": _marked(hypothesis, reference),
        }
        entries.append(entry)
    return template("audit.html").render(name=name, summary=summary, limit=limit, entries=entries)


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


def audio_address(fields: Sequence[Any], seconds: float = MOST_AUDIO_SECONDS) -> str | None:
    """Returns the start of a clip as a data URL. None if the audio is gone, or would take a shell command to get."""
    ref = AudioRef(*fields)
    if ref.command:
        return None
    try:
        samples = reading.load(ref._replace(duration=min(ref.duration or seconds, seconds)))
    except reading.AudioError:
        return None
    encoded = io.BytesIO()
    soundfile.write(encoded, samples.clip(-1, 1), SAMPLE_RATE, format="MP3")
    return f"data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
