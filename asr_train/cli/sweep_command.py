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
from asr_train.training.result import incomplete_scores, read_result

logger = logging.getLogger(__name__)

# Random letters get a few right, and must not outrank a model that is learning but still blank.
_CER_OF_CHANCE = 80
_WER_OF_CHANCE = 100


def sweep(command: Command, options: Namespace) -> int:
    """Makes each run in processes of its own, so that a failure ends no other. Returns the worst status."""
    if options.cfg:
        raise UserError("--cfg prints the config of one run, so it does not go with --multirun.")
    if launched_processes() > 1:
        raise UserError("A sweep starts its runs' processes itself. Run `asr-train train --multirun --processes N`.")
    runs = swept_runs(command)
    statuses = []
    with catching(heeded_signals(), lambda _: None, ignore_afterwards=True) as caught:
        for number, run in enumerate(runs, 1):
            logger.info("Run %d of %d: %s", number, len(runs), run.folder)
            output = sys.__stderr__
            if options.dry_run:
                print(run.folder, flush=True)
                output = None
            statuses.append(run_processes(_arguments(run.command, options), 1, caught, stdout=output))
            if caught:
                logger.info("The sweep was stopped by %s. The same command goes on.", caught[0].name)
                break
    if not options.dry_run:
        _show(runs, {run.folder: status for run, status in zip(runs, statuses, strict=False) if status})
    return max(statuses)


def _arguments(command: Command, options: Namespace) -> list[str]:
    arguments = ["asr_train.cli", "train", *command.overrides]
    if command.config_dir:
        arguments.append(f"--config-dir={command.config_dir}")
    if command.from_config:
        arguments.append(f"--from-config={command.from_config}")
    processes = getattr(options, "processes", 1)  # `train.py` has no such flag, and trains in one process
    if processes:
        arguments.append(f"--processes={processes}")
    if command.trust_code:
        arguments.append("--trust-code")
    if options.dry_run:
        arguments.append("--dry-run")
    return arguments


def _show(runs: list[SweptRun], failed: dict[Path, int]) -> None:
    """Prints the runs, best first, and writes a report on them all. `failed` has the statuses other than 0."""
    results = {run.folder: read_result(run.folder) for run in runs}
    for folder, status in failed.items():
        if status == 1 and incomplete_scores(results[folder]):
            results[folder]["state"] = "incomplete"
        # A run that refuses its command keeps the result of an earlier one, which had other settings.
        elif results[folder].get("state") != "failed":
            results[folder] = {"state": "refused"}
    finals = {folder: result["final"] for folder, result in results.items() if "final" in result}
    metric = _common_metric(runs, list(finals.values()))
    runs = sorted(runs, key=lambda run: _sort_key(finals.get(run.folder), metric))
    if len({(final["utterances"], final["plain_characters"]) for final in finals.values()}) > 1:
        logger.warning("The runs were validated on different text, so their order says little.")
    if not finals:
        logger.warning("No run has a validated final/, so they are not ranked.")
    _write_report([run.folder for run in runs if (run.folder / METRICS).exists()], common_folder(runs) / REPORT)
    print("\n".join(_table(runs, results, list(finals.values()))))
    if finals:
        rates = sorted(_sort_key(final, metric)[0] for final in finals.values())
        tie = ", with a tie decided by the plain CER and the loss" if rates.count(rates[0]) > 1 else ""
        print(f"Best by {metric}{tie}: {runs[0].folder}")


def _common_metric(runs: list[SweptRun], finals: list[dict[str, Any]]) -> str:
    """Names what ranks the runs: the loss if all of them ask for it, else the main rate that they share."""
    if all(run.config.checkpoint.metric == "loss" for run in runs):
        return "loss"
    rates = {final.get("main_rate") for final in finals}
    if len(rates) == 1 and None not in rates:
        return str(rates.pop())
    return "plain_cer"  # which means something in every script


def _sort_key(final: dict[str, Any] | None, metric: str) -> tuple[float, ...]:
    """Gives the metric, and then the plain CER and the loss, which decide between runs no better than chance."""
    if final is None:
        return (math.inf,) * 4  # after even a validated run without scores
    return tuple(_capped(final, key) for key in (metric, "plain_cer", "loss"))


def _capped(final: dict[str, Any], key: str) -> float:
    score: float | None = final[key]
    if score is None:
        return math.inf
    if key == "loss":
        return score
    return min(score, _WER_OF_CHANCE if key.endswith("wer") else _CER_OF_CHANCE)


def _table(runs: list[SweptRun], results: dict[Path, dict[str, Any]], finals: list[dict[str, Any]]) -> list[str]:
    header = ["", *runs[0].values, "state", "steps"]
    columns = []
    if finals:
        rates = telling_rates(*finals)
        columns = ["loss", *rates]
        header += ["loss", *map(title, rates)]
    rows = [header]
    for place, run in enumerate(runs, 1):
        result = results[run.folder]
        cells = [*run.values.values(), result.get("state", "not begun"), str(result.get("step", ""))]
        if "final" in result:
            scores = [rounded(result["final"][key]) for key in columns]
            rows.append([str(place), *cells, *scores])
        else:
            rows.append(["", *cells] + [""] * len(columns))
    return aligned(rows, left=len(runs[0].values) + 2)


def _write_report(folders: list[Path], path: Path) -> None:
    from asr_train.report.page import PAGE, write_shareable  # slow to import

    if folders:
        write_shareable(OutputFile(path, PAGE), [read_run(str(folder)) for folder in folders])
        logger.info("Report: %s", path)
