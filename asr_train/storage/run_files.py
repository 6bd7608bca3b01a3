"""The names that training keeps for itself in a run folder."""

import re
from pathlib import Path

CHECKPOINTS = "checkpoints"
FINAL = "final"
CONFIG = "config.yaml"
COMMAND = "command.json"
METRICS = "metrics.jsonl"
SKIPPED = "skipped.jsonl"
EVENTS = "events.jsonl"
DIAGNOSIS = "diagnosis.json"
REPORT = "report.html"
MEASURED = "measured"
PROFILE = "profile"
TENSORBOARD = "tensorboard"
LOCK = ".lock"
LOG = "train.log"
RESULT = "result.json"
FAILURE = "failure.txt"
LABELS = "model_labelled"

WRITTEN_AT_START = (RESULT, FAILURE, LABELS)  # these may be written before the training begins
WRITTEN_IN_TRAINING = (
    CHECKPOINTS,
    FINAL,
    CONFIG,
    COMMAND,
    METRICS,
    SKIPPED,
    EVENTS,
    DIAGNOSIS,
    REPORT,
    MEASURED,
    PROFILE,
)
_RESERVED = {LOCK, LOG, *WRITTEN_AT_START, *WRITTEN_IN_TRAINING} - {FINAL, REPORT}


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{9,})", path.name) for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def has_begun(folder: Path) -> bool:
    """Whether a training has begun here, so that the names above are its own."""
    if saved_steps(folder):
        return True
    signs = ((LOCK, LOG, COMMAND), (CONFIG, METRICS, SKIPPED))
    return any(all((folder / name).exists() for name in names) for names in signs)


def owning_run(path: Path) -> Path | None:
    """The run folder that keeps this name for itself, if any. Other commands may write a run's report and model."""
    entry = path
    if path.parent.name == CHECKPOINTS and path.name.startswith("step-"):
        entry = path.parent
    if entry.name in _RESERVED and has_begun(entry.parent):
        return entry.parent
    return None
