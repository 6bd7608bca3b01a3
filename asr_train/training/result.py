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
    """Empty if there is none, or a damaged one."""
    with suppress(UserError):
        result = read_json(run / RESULT)
        if isinstance(result, dict) and type(result.get("step")) is int:
            return result
    return {}


def record_state(run: Path, state: State, step: int | None = None, cause: str | None = None) -> None:
    """`step` is by default the newest checkpoint's. A finished run stays so until its final/ is set aside."""
    if (run / FINAL).exists() and read_result(run).get("state", "finished") == "finished":
        return
    result = {"state": state, "step": max(saved_steps(run), default=0) if step is None else step}
    write_json(run / RESULT, result | ({"cause": cause} if cause else {}))


def record_finish(run: Path, result: dict[str, Any]) -> None:
    write_json(run / RESULT, result)


def record_failure(run: Path, cause: str) -> None:
    with suppress(UserError, OSError):  # the disk may be what failed
        record_state(run, "failed", cause=cause)
