"""result.json, which tells a script how a run stands."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from asr_train.core.errors import UserError
from asr_train.storage.files import read_json
from asr_train.storage.run_files import FINAL, RESULT, saved_steps
from asr_train.storage.writing import write_json

State = Literal["running", "stopped", "failed"]


def read_result(run: Path) -> dict[str, Any]:
    """The run's result, which is empty if there is none or it is damaged."""
    with suppress(UserError):
        result = read_json(run / RESULT)
        if isinstance(result, dict) and type(result.get("step")) is int:
            return result
    return {}


def incomplete_scores(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The final scores of those validation sets of which some clips were not scored."""
    sets = [result, *result.get("other_sets", {}).values()]
    return [each["final"] for each in sets if each.get("final", {}).get("missing")]


def record_state(run: Path, state: State, step: int | None = None, cause: str | None = None) -> None:
    """Writes the state, by default with the newest checkpoint's step. A finished run stays so while it has final/."""
    if (run / FINAL).exists() and read_result(run).get("state", "finished") == "finished":
        return
    if step is None:
        step = max(saved_steps(run), default=0)
    result: dict[str, Any] = {"state": state, "step": step}
    if cause:
        result["cause"] = cause
    write_json(run / RESULT, result)


def record_finish(run: Path, result: dict[str, Any]) -> None:
    write_json(run / RESULT, result)


def record_failure(run: Path, cause: str) -> None:
    with suppress(UserError, OSError):  # the disk may be what failed
        record_state(run, "failed", cause=cause)
