"""Tells the user how the run goes: a bar on a terminal, plain lines elsewhere, and the run's files."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from asr_train.core.terminal import quoted, rounded, shows_progress
from asr_train.core.utterance import SAMPLE_RATE, Problem
from asr_train.engine.base import Update
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.results import telling_rates, title
from asr_train.training.monitoring.metrics import MetricsWriter
from asr_train.training.progress import Progress
from asr_train.training.result import record_state
from asr_train.training.step import Losses
from asr_train.training.validation import Validation

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 60


class Reporter:
    """Shows and logs the run's progress. On ranks other than 0 it has no `metrics`, and does nothing."""

    def __init__(
        self,
        metrics: MetricsWriter | None,
        corpora: Sequence[str],
        first_step: int,
        total_steps: int,
        refresh_report: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`refresh_report` is told how many seconds old the report may be."""
        self.metrics = metrics
        self.corpora = corpora
        self.total_steps = total_steps
        self.refresh_report = refresh_report
        self.first_step = first_step
        self.started = time.monotonic()
        self.is_silent = False
        self.has_warned = False  # of a skipped utterance
        self.bar = tqdm(
            initial=first_step,
            total=total_steps,
            disable=metrics is None or not shows_progress() or first_step >= total_steps,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            dynamic_ncols=True,
            smoothing=0.02,
        )

    def start_clock(self) -> None:
        """Starts the clock from which the time that is left is reckoned."""
        self.started = time.monotonic()
        self.bar.unpause()

    def step(self, state: Progress) -> None:
        if not self.bar.disable:
            self.bar.total = max(self.total_steps, state.position.step)
            self.bar.update()

    def log_step(self, state: Progress, epoch: int, losses: Losses, lr: float, update: Update, peak_bytes: int) -> None:
        if not self.metrics:
            return
        step = state.position.step
        window = state.window
        row: dict[str, Any] = {
            "split": "train",
            "step": step,
            "epoch": epoch,
            **losses.as_row(),
            "lr": lr,
            "grad_norm": update.grad_norm,
            "loss_scale": update.loss_scale,
            "utterances": window.utterances,
            "audio_seconds": window.samples / SAMPLE_RATE,
            "skipped_steps": state.skipped_steps,
            "skipped_utterances": state.skipped_utterances,
            "padding": window.padding,
            "seconds": round(window.seconds, 4),
            "audio_seconds_per_second": round(window.audio_seconds_per_second, 1),
            "peak_memory_bytes": peak_bytes,
            "data_wait_seconds": round(window.data_wait_seconds, 4),
        }
        if len(self.corpora) > 1:
            present = [number for number in range(len(self.corpora)) if losses.counts[:, number].any()]
            row["corpus_loss"] = {self.corpora[number]: losses.total(number) for number in present}
        self.metrics.log(row)
        summary = _summary(state, epoch, losses, lr)
        self.bar.set_postfix_str(summary, refresh=False)
        left = (time.monotonic() - self.started) / (step - self.first_step) * max(self.total_steps - step, 0)
        logger.log(
            logging.INFO if self.bar.disable and not self.is_silent else logging.DEBUG,
            "step %d/%d, %s, %.1f%% padding, %.0f%% data wait, peak memory %.1f GB, %s left",
            step,
            max(self.total_steps, step),
            summary,
            100 * row["padding"],
            100 * window.data_wait_seconds / max(window.seconds, 1e-9),
            peak_bytes / 1e9,
            tqdm.format_interval(left),
        )
        self.refresh_report(_REPORT_SECONDS)

    def log_validation(self, step: int, epoch: int, validation: Validation) -> None:
        if not self.metrics:
            return
        rows = [{"split": "valid", "step": step, "epoch": epoch} | each.row for each in validation.sets]
        self.metrics.log(*rows)
        diagnoses = {each.row["set"]: {"step": step, "title": each.title, **each.diagnosis} for each in validation.sets}
        self.metrics.diagnose(diagnoses)
        for each in validation.sets:
            logger.info("step %d, validation on %s: %s", step, each.title, _rates(each.row))
        sample = _sample(validation.ranking.pairs)
        logger.info("  said:  %s\n  heard: %s", quoted(sample.reference), quoted(sample.hypothesis))
        if step < self.total_steps:
            self.refresh_report(0)

    def log_skipped(self, step: int, problems: Sequence[Problem], first: bool) -> None:
        if not self.metrics:
            return
        self.metrics.skip(step, problems)
        if first and not self.has_warned:
            self.has_warned = True
            problem = problems[0]
            fate = "Skipped" if problem.unusable else "Kept"
            logger.warning(
                "%s %s: %s (%s). skipped.jsonl names it and any others.",
                fate,
                problem.id,
                problem.cause,
                problem.detail,
            )

    def log_save(self, step: int) -> None:
        if self.metrics:
            self.metrics.note("checkpoint", step)
            self.metrics.sync()
            record_state(self.metrics.folder, "running", step)

    def fall_silent(self) -> None:
        """Stops all output but the files, for steps that are thrown away."""
        self.bar.leave = False
        self.is_silent = True
        self.refresh_report = lambda _: None
        self.bar.close()

    def close(self) -> None:
        self.bar.close()
        if self.metrics:
            self.metrics.close()


def _summary(state: Progress, epoch: int, losses: Losses, lr: float) -> str:
    speed = state.window.audio_seconds_per_second
    decimals = 1 if speed < 10 else 0
    measures = "".join(f"{name.replace('_', ' ')} {value:.3g}, " for name, value in losses.measures().items())
    return f"epoch {epoch}, loss {losses.total():.3f}, {measures}lr {lr:.2e}, {speed:.{decimals}f} audio s/s"


def _rates(row: dict[str, Any]) -> str:
    names = {"loss": "loss"} | {rate: title(rate) for rate in telling_rates(row)}
    parts = [f"{name} {rounded(row[key])}" for key, name in names.items()]
    if "reward" in row:
        parts.append(f"reward {row['reward']:.4f}")
    if row["missing"]:
        parts.append(f"incomplete: without {row['missing']} of {row['utterances']} utterances, which cannot be read")
    return ", ".join(parts)


def _sample(pairs: list[Pair]) -> Pair:
    """The utterance that best fills most of a line. It is the same in each validation, and so shows the progress."""
    return min(pairs, key=lambda pair: (pair.hypothesis is None, abs(len(pair.reference) - 50)))
