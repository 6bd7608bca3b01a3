"""`train --multirun`: makes a sweep's runs one after another, and ranks them."""

import logging
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from asr_train.config.job import Command
from asr_train.core.errors import UserError
from asr_train.core.signals import catching, heeded_signals
from asr_train.core.terminal import aligned, rounded
from asr_train.engine.launch import launched_processes
from asr_train.report.run_log import read_run
from asr_train.run.launcher import run_processes
from asr_train.run.sweep import SweptRun, common_folder, swept_runs
from asr_train.scoring.results import telling_rates, title
from asr_train.storage.outputs import OutputFile
from asr_train.storage.run_files import METRICS, REPORT
from asr_train.training.result import read_result

logger = logging.getLogger(__name__)

_CER_OF_CHANCE = 80  # random letters get a few right, and must not outrank a model that is learning but still blank


def sweep(command: Command, options: Namespace) -> int:
    """Each run has processes of its own, so one that fails does not end the others. Returns the worst status."""
    if options.cfg:
        raise UserError("--cfg prints the config of one run, so it does not go with --multirun.")
    if launched_processes() > 1:
        raise UserError("A sweep starts its runs' processes itself. Run `asr-train train --multirun --processes N`.")
    runs = swept_runs(command)
    statuses = []
    with catching(heeded_signals(), lambda _: None, ignore_afterwards=True) as caught:
        for number, run in enumerate(runs, 1):
            logger.info("Run %d of %d: %s", number, len(runs), run.folder)
            if options.dry_run:
                print(run.folder, flush=True)
            output = None if options.dry_run else sys.__stderr__
            statuses.append(run_processes(_arguments(run.command, options), 1, caught, stdout=output))
            if caught:
                logger.info("The sweep was stopped by %s. The same command goes on.", caught[0].name)
                break
    if not options.dry_run:
        _show(runs, {run.folder for run, status in zip(runs, statuses, strict=False) if status})
    return max(statuses)


def _arguments(command: Command, options: Namespace) -> list[str]:
    # `train.py` trains in one process unless a launcher has started more.
    valued: dict[str, object] = {"--config-dir": command.config_dir, "--from-config": command.from_config}
    valued["--processes"] = getattr(options, "processes", 1)
    switches = {"--trust-code": command.trust_code, "--dry-run": options.dry_run}
    flags = [f"{flag}={value}" for flag, value in valued.items() if value] + [
        flag for flag in switches if switches[flag]
    ]
    return ["asr_train.cli", "train", *command.overrides, *flags]


def _show(runs: list[SweptRun], failed: set[Path]) -> None:
    # A run that refuses its command keeps the result of an earlier one, which had other settings.
    results = {run.folder: read_result(run.folder) for run in runs}
    results |= {folder: {"state": "refused"} for folder in failed if results[folder].get("state") != "failed"}
    finals = {folder: result["final"] for folder, result in results.items() if "final" in result}
    metrics = {run.config.checkpoint.metric for run in runs}
    # Losses of different tokenizers or models cannot be compared, so `auto` goes by its error rate alone.
    metric = metrics.pop() if len(metrics) == 1 and "auto" not in metrics else "plain_cer"
    runs = sorted(runs, key=lambda run: _place(finals.get(run.folder), metric))
    if len({(final["utterances"], final["plain_characters"]) for final in finals.values()}) > 1:
        logger.warning("The runs were validated on different text, so their order says little.")
    if not finals:
        logger.warning("No run has a validated final/, so they are not ranked.")
    columns = ["loss", *telling_rates(*finals.values())] if finals else []
    header = ["", *runs[0].values, "state", "steps", *(each if each == "loss" else title(each) for each in columns)]
    rows = [
        [str(place) if run.folder in finals else "", *run.values.values(), *_cells(results[run.folder], columns)]
        for place, run in enumerate(runs, 1)
    ]
    _write_report([run.folder for run in runs if (run.folder / METRICS).exists()], common_folder(runs) / REPORT)
    print("\n".join(aligned([header, *rows], left=len(runs[0].values) + 2)))
    if finals:
        is_tie = (
            sum(_place(final, metric)[0] == _place(finals[runs[0].folder], metric)[0] for final in finals.values()) > 1
        )
        print(f"Best by {metric}{', with a tie decided by the loss' * is_tie}: {runs[0].folder}")


def _place(final: dict[str, Any] | None, metric: str) -> tuple[float, ...]:
    """The loss decides between runs whose output is no better than chance."""
    if final is None:
        return (math.inf,) * 3
    rate, loss = (math.inf if final[key] is None else final[key] for key in (metric, "loss"))
    return (min(rate, _CER_OF_CHANCE) if metric == "plain_cer" else rate), loss


def _cells(result: dict[str, Any], columns: list[str]) -> list[str]:
    scores = [rounded(result["final"][key]) if "final" in result else "" for key in columns]
    return [result.get("state", "not begun"), str(result.get("step", "")), *scores]


def _write_report(folders: list[Path], path: Path) -> None:
    from asr_train.report.page import PAGE, render  # slow to import

    if folders:
        OutputFile(path, PAGE).write([render([read_run(str(folder)) for folder in folders])])
        logger.info("Report: %s", path)
