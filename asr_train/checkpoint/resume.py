"""Chooses the checkpoint to go on from, and checks that it is of the same run."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from asr_train import migrations
from asr_train.checkpoint import layout
from asr_train.core.errors import UserError, some
from asr_train.core.schema import flatten
from asr_train.storage.files import read_json
from asr_train.storage.run_files import FINAL, METRICS, saved_steps
from asr_train.storage.writing import set_aside

logger = logging.getLogger(__name__)


def choose_checkpoint(run: Path, resume: str, may_set_aside: bool = True) -> Path | None:
    if resume == "auto":
        return layout.newest_whole(run, may_set_aside)
    used = bool(saved_steps(run)) or any((run / name).exists() for name in (FINAL, METRICS))
    if resume == "never":
        if used:
            raise UserError(f"resume=never, but {run} already holds a run. Choose another output_dir, or resume=auto.")
        return None
    checkpoint = Path(resume)
    fault = layout.damage(checkpoint)
    if fault:
        raise UserError(f"resume={resume} is not a whole checkpoint: {fault}. Name a checkpoints/step-N folder.")
    layout.require_optimizer_state(checkpoint)
    if saved_steps(run) and not layout.is_of(run, checkpoint):
        raise UserError(
            f"resume={resume} is not among the checkpoints of {run}, which has checkpoints of its own. "
            "Set resume=auto to go on from those, or choose another output_dir. To take back a checkpoint that was "
            "set aside, give it its old name."
        )
    return checkpoint


def require_same_run(
    checkpoint: Path,
    identity: dict[str, Any],
    under: str = "",
    apart_from: Collection[str] = (),
    ids: Sequence[str] = (),
) -> None:
    """Compares the sections that `identity` has, or their keys that start with `under`.

    A setting that the checkpoint lacks was added by a later release, and is not compared. `ids` are utterances
    that are known to differ.
    """
    recorded = migrations.checkpoint_identity(read_json(checkpoint / layout.META)["identity"])
    before = flatten({section: recorded.get(section) for section in identity})
    now = flatten(identity)
    compared = (key for key in before if key.startswith(under) and key not in apart_from)
    changed = [key for key in compared if now.get(key) != before[key]]
    differences = [_describe(key, before[key], now.get(key)) for key in changed]
    if differences:
        raise another_run(checkpoint, differences + ([f"see {some(ids)}"] if ids else []))


def another_run(checkpoint: Path, differences: Sequence[str]) -> UserError:
    return UserError(
        f"Cannot resume from {checkpoint}, because this is no longer the same run: {'; '.join(differences)}. "
        "Undo that, go on with the run's own settings through `asr-train resume`, "
        f"or start from its weights in another output_dir with init_from.path={checkpoint}."
    )


def _describe(key: str, before: Any, now: Any) -> str:
    name = key.removeprefix("fingerprint.")
    if name != key and isinstance(before, str):  # a hash would tell the user nothing
        whole, _, part = name.rpartition(".")
        return f"the {part} of {whole} changed"
    return f"{name} was {before!r} and is {now!r}"


def set_aside_later(run: Path, step: int) -> bool:
    """Returns whether there were any."""
    later = [each for each in saved_steps(run) if each > step]
    for each in reversed(later):
        moved = set_aside(layout.checkpoint_path(run, each), "superseded")
        logger.warning("The run goes on from an earlier step, so a later checkpoint is now %s.", moved)
    return bool(later)
