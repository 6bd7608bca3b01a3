"""Chooses the checkpoint to go on from, and checks that it is of the same run."""

import logging
import re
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

_OF_A_CORPUS = re.compile(r".+\[\d+\]\.\w+")  # a fingerprint's key, such as data.train[0].audio


def choose_checkpoint(run: Path, resume: str, may_set_aside: bool = True) -> Path | None:
    if resume == "auto":
        return layout.newest_whole(run, may_set_aside)
    if resume == "never":
        if saved_steps(run) or (run / FINAL).exists() or (run / METRICS).exists():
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


def recorded_identity(checkpoint: Path) -> dict[str, Any]:
    """The settings and fingerprints that a resumed run must share with this checkpoint."""
    return migrations.checkpoint_identity(read_json(checkpoint / layout.META)["identity"])


def require_same_run(checkpoint: Path, identity: dict[str, Any], apart_from: Collection[str] = ()) -> None:
    """Refuses settings that differ from those that the checkpoint recorded."""
    recorded = recorded_identity(checkpoint)
    before = flatten({section: recorded.get(section) for section in identity})
    now = flatten(identity)
    changed = [key for key in before if key not in apart_from and now.get(key) != before[key]]
    if "model.family" in changed:  # then nearly every model setting differs
        raise UserError(
            f"{layout.run_of(checkpoint)} holds a run whose model.family was {before['model.family']!r}, "
            f"and it is now {now['model.family']!r}. For a new run, choose another output_dir."
        )
    if changed:
        raise _another_run(checkpoint, [f"{key} was {before[key]!r} and is {now.get(key)!r}" for key in changed])


def warn_of_lost_settings(checkpoint: Path) -> None:
    """Warns if the run would still depend on a setting that no longer exists."""
    meta = read_json(checkpoint / layout.META)
    warning = migrations.resume_warning(meta["identity"], meta["step"])
    if warning:
        logger.warning("%s", warning)


def require_same_data(checkpoint: Path, fingerprint: dict[str, Any], under: str, ids: Sequence[str] = ()) -> None:
    """Refuses data that differ from the checkpoint's, in the fingerprint's keys that start with `under`.

    `ids` are utterances that are known to differ.
    """
    before = flatten(recorded_identity(checkpoint).get("fingerprint", {}))
    now = flatten(fingerprint)
    changed = [key for key in before if key.startswith(under) and now.get(key) != before[key]]
    of_corpora = [key for key in changed if _OF_A_CORPUS.fullmatch(key)]
    if changed and changed == of_corpora and migrations.may_read_data_differently(recorded_identity(checkpoint)):
        logger.warning(
            "Data is now read differently than when this run began, or has changed: %s. The run goes on with it as it "
            "is now, so its result may differ from that of an unbroken run.",
            some(sorted({key.rpartition(".")[0] for key in changed})),
        )
    elif changed:
        differences = [_describe(key, before[key], now.get(key)) for key in changed]
        if ids:
            differences.append(f"see {some(ids)}")
        raise _another_run(checkpoint, differences)


def _another_run(checkpoint: Path, differences: Sequence[str]) -> UserError:
    return UserError(
        f"Cannot resume from {checkpoint}, because this is no longer the same run: {'; '.join(differences)}. "
        "Undo that, go on with the run's own settings through `asr-train resume`, "
        f"or start from its weights in another output_dir with init_from.path={checkpoint}."
    )


def _describe(key: str, before: Any, now: Any) -> str:
    if isinstance(before, str):  # a hash would tell the user nothing
        whole, _, part = key.rpartition(".")
        return f"the {part} of {whole} changed"
    return f"{key} was {before!r} and is {now!r}"


def set_aside_later(run: Path, step: int) -> bool:
    """Sets aside the checkpoints after `step`, and returns whether there were any."""
    later = [each for each in saved_steps(run) if each > step]
    for each in reversed(later):
        moved = set_aside(layout.checkpoint_path(run, each), "superseded")
        logger.warning("The run goes on from an earlier step, so a later checkpoint is now %s.", moved)
    return bool(later)
