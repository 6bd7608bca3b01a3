"""Fills the report's template. Everything from a run is escaped by it, and the page has no script."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import soundfile
from tqdm import tqdm

from asr_train.audio import reading
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.report import charts
from asr_train.report.run_log import MOST_EVENTS, RunLog
from asr_train.storage.outputs import Kind
from asr_train.training import outcome

PAGE = Kind("a report", rb"<!doctype html>\n.*?: training report</title>", is_marked=True)
MOST_AUDIO_SECONDS = 20.0


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["clock"] = tqdm.format_interval
    return environment.from_string(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def render(runs: Sequence[RunLog], with_audio: bool = True) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    values = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    return template("page.html").render(
        runs=runs,
        colour=charts.colour,
        charts=charts.inline_charts(runs),
        settings={key: each for key, each in values.items() if len(runs) == 1 or len(set(map(str, each))) > 1},
        audio=audio_address if with_audio else None,
        most_events=MOST_EVENTS,
        heading=outcome.heading,
        table=outcome.table,
    )


def audio_address(fields: Sequence[Any], seconds: float = MOST_AUDIO_SECONDS) -> str | None:
    """None if the audio is gone, or would take a shell command to get."""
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
