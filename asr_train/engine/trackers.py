"""Accelerate's experiment trackers, such as W&B and MLflow. Credentials come from their own environment."""

from pathlib import Path
from typing import Any

from accelerate import tracking

from asr_train.core.errors import UserError, suggest
from asr_train.storage.shareable import shareable_settings


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise UserError(f"train.trackers: there is no '{name}'. {suggest(name, tracking.LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, tracking.get_available_trackers()):
            raise UserError(f"train.trackers: {name} is not installed. Run: pip install {name}")


def start_trackers(names: list[str], project: str, folder: Path, settings: dict[str, Any]) -> list[Any]:
    """Each has `log(values, step)` and `finish()`. A tracker may send the settings away, so it gets no paths."""
    trackers = []
    for name in names:
        kind = tracking.LOGGER_TYPE_TO_CLASS[name]
        if kind.requires_logging_directory:
            tracker = kind(project, str(folder / name))
        else:
            tracker = kind(project)
        tracker.start()
        tracker.store_init_configuration({key: str(value) for key, value in shareable_settings(settings).items()})
        trackers.append(tracker)
    return trackers
