"""Draws the curves of one or several runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asr_train.report.drawing import STYLE, colour, inline_chart
from asr_train.report.run_log import MOST_EVENTS, RunLog, labels_of
from asr_train.scoring.error_rates import RATES
from asr_train.scoring.results import telling_rates
from asr_train.storage.outputs import Kind

PICTURE = Kind("a picture of curves", rb"\x89PNG.{8}IHDR\0\0\x05\x96.*?Matplotlib")  # 1430 pixels wide
TITLES = {
    "loss": "Training loss",
    "valid_loss": "Validation loss",
    "wer": "Validation WER (%)",
    "cer": "Validation CER (%)",
    "mer": "Validation MER (%)",
    "plain_wer": "WER without case, punctuation (%)",
    "plain_cer": "CER without case, punctuation (%)",
    "plain_mer": "MER without case, punctuation (%)",
    "reward": "Reward of the samples",
    "valid_reward": "Validation reward",
    "kl": "KL divergence from the reference",
    "length": "Tokens in a sample",
    "clipped_share": "Share of clipped ratios",
    "margin": "Preference margin",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "speed": "Audio seconds per second",
    "wait": "Time lost waiting for data (%)",
}
_LOGARITHMIC = ("loss", "valid_loss", *RATES, "grad_norm", "loss_scale")
_DASHES = ("-", "--", ":", "-.")


def inline_charts(runs: Sequence[RunLog]) -> dict[str, str]:
    """Maps each chart's title to its SVG element."""
    charts: dict[str, str] = {}
    for quantity in _present(runs):
        with inline_chart(charts, TITLES[quantity]) as axes:
            _draw(axes, quantity, runs)
    return charts


def save_png(runs: Sequence[RunLog], path: Path) -> None:
    quantities = _present(runs)
    rows = max(1, math.ceil(len(quantities) / 3))
    with matplotlib.rc_context(STYLE):
        figure = Figure((13, 3 * rows), layout="constrained")
        for place, quantity in enumerate(quantities, 1):
            _draw(figure.add_subplot(rows, 3, place, title=TITLES[quantity]), quantity, runs)
        keys = [matplotlib.lines.Line2D([], [], color=colour(place)) for place in range(len(runs))]
        figure.legend(keys, labels_of(runs), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, format="png", dpi=110)


def _present(runs: Sequence[RunLog]) -> list[str]:
    """Names the quantities that have a curve. Of the rates there are only the telling ones, with the main one first."""
    present = {quantity for run in runs for quantity, _ in run.curves}
    rates = telling_rates(*(row for run in runs for row in run.telling_rows))
    ordered = dict.fromkeys([rates[0], *TITLES])
    return [quantity for quantity in ordered if quantity in present and (quantity in rates or quantity not in RATES)]


def _draw(axes: Axes, quantity: str, runs: Sequence[RunLog]) -> None:
    labels = {name: run.shown(name) for run in runs for kind, name in run.curves if kind == quantity}
    sets = sorted(labels)
    values: list[float] = []
    for place, run in enumerate(runs):
        for number, name in enumerate(sets):
            curve = run.curves.get((quantity, name))
            if curve:
                steps, points = curve.points()
                values += points
                marker = "." if len(steps) < 30 else ""
                axes.plot(steps, points, linestyle=_dash(number), color=colour(place), linewidth=1.2, marker=marker)
        if quantity == "loss":
            _mark_events(axes, run, colour(place))
    if len(sets) > 1:
        keys = [matplotlib.lines.Line2D([], [], color="grey", linestyle=_dash(number)) for number in range(len(sets))]
        axes.legend(keys, [labels[name] for name in sets], frameon=False)
    if quantity in _LOGARITHMIC and 0 < 30 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter("")
    elif min(values) >= 0:
        axes.set_ylim(0, 1.08 * max(values) or 1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(5, integer=True))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)


def _dash(number: int) -> Any:
    return _DASHES[number % len(_DASHES)]


def _mark_events(axes: Axes, run: RunLog, run_colour: str) -> None:
    """Draws a dotted line at each resume, and a tick at each other event."""
    for event in run.events[-MOST_EVENTS:]:
        if event["event"] == "resume":
            axes.axvline(event["step"], color=run_colour, linewidth=0.8, linestyle=":")
        else:
            axes.axvline(event["step"], ymax=0.04, color=run_colour, linewidth=0.8)
