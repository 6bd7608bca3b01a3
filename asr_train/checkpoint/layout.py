"""A run's checkpoints on the disk: where they lie, whether one is whole, and which are best and are kept."""

import errno
import logging
import math
import re
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asr_train.core.errors import UserError
from asr_train.models.locating import is_nemo_file
from asr_train.models.store.metadata import METADATA, UnknownVersion, require_known_version
from asr_train.storage.files import checksum, read_json
from asr_train.storage.run_files import CHECKPOINTS, FINAL, saved_steps
from asr_train.storage.writing import resolved, set_aside, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
SCORES = "scores"  # the state by which checkpoints are ranked: each validated step's score
META = "meta.json"
STATE = "state.json"
MODEL = "model"
OPTIMIZER = "optimizer"
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)
_DROPPED = "dropped"  # in meta.json: the optimizer's files, once they have been deleted
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")

Scores = Mapping[int, float | None]  # by step; lower is better


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09d}"


def is_of(run: Path, checkpoint: Path) -> bool:
    """Whether a folder is one of the run's present checkpoints."""
    return any(resolved(checkpoint) == resolved(checkpoint_path(run, step)) for step in saved_steps(run))


def run_of(checkpoint: Path) -> Path:
    """The folder of the run that a checkpoint lies in."""
    return checkpoint.absolute().parent.parent


def ranked(steps: Collection[int], scores: Scores) -> list[int]:
    """The steps that have a finite score, best first. Of equal scores the newer is better."""
    finite = {step: score for step, score in scores.items() if score is not None and math.isfinite(score)}
    return sorted(finite.keys() & steps, key=lambda step: (finite[step], -step))


def retained(steps: Collection[int], scores: Scores, keep: int) -> set[int]:
    """The `keep` best steps and the newest. If fewer than `keep` have a score, the newest of the others fill up."""
    best = ranked(steps, scores)
    others = sorted(set(steps).difference(best), reverse=True)
    newest = sorted(steps)[-1:]
    return set((best + others)[:keep] + newest)


def describe_files(folder: Path, files: list[Path]) -> dict[str, dict[str, int]]:
    return {str(file.relative_to(folder)): {"size": file.stat().st_size, "crc32": checksum(file)} for file in files}


def damage(checkpoint: Path, part: str = "") -> str | None:
    """What is wrong with a checkpoint, or with one of its folders, if anything."""
    try:
        meta = read_json(checkpoint / META)
        if not (isinstance(meta, dict) and type(meta.get("format_version")) is int):
            return f"{META} has no format_version"
        require_known_version(meta, checkpoint / META, FORMAT_VERSION)
        files = meta.get("files")
        if not (isinstance(files, dict) and f"{MODEL}/{METADATA}" in files and isinstance(meta.get("identity"), dict)):
            return f"{META} is not as it was written"
        for name, expected in files.items():
            if name.startswith(part) and describe_files(checkpoint, [checkpoint / name]) != {name: expected}:
                return f"{name} is not as it was written"
    except UnknownVersion:
        raise
    except (UserError, OSError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and cause.errno not in _NOT_THERE:
            raise UserError(
                f"Cannot read {checkpoint}: {cause.strerror}. That may pass, so it is not taken for damaged. Run the "
                "command again, or rename that folder to go on without it."
            ) from error
        return str(error)
    return None


def remove(checkpoint: Path) -> None:
    """Deletes a checkpoint's own files, and sets any others aside. A crash leaves no part of it under its name."""
    if damage(checkpoint, META):
        set_aside(checkpoint, "damaged")
        return
    meta = read_json(checkpoint / META)
    own = {META, *meta["files"], *meta.get(_DROPPED, ())}
    files = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if not path.is_dir()}
    if files <= own:
        hidden = checkpoint.with_name(f".{checkpoint.name}.{uuid.uuid4().hex[:8]}.removed")
        checkpoint.rename(hidden)
        shutil.rmtree(hidden, ignore_errors=True)
        return
    rest = set_aside(checkpoint, "pruned")
    for name in files & own:
        (rest / name).unlink()
    logger.warning("%s was pruned. The files that were added to it are in %s.", checkpoint, rest)


def drop_optimizer_state(checkpoint: Path) -> None:
    """Deletes the optimizer's files.

    meta.json is changed first, so a crash leaves the checkpoint whole, and the next call finishes the work.
    """
    if damage(checkpoint, META) or not (checkpoint / OPTIMIZER).exists():
        return
    meta = read_json(checkpoint / META)
    if _DROPPED not in meta:
        meta[_DROPPED] = [name for name in meta["files"] if name.startswith(f"{OPTIMIZER}/")]
        meta["files"] = {name: each for name, each in meta["files"].items() if name not in meta[_DROPPED]}
        write_json(checkpoint / META, meta)
    for file in (checkpoint / OPTIMIZER).iterdir():
        if f"{OPTIMIZER}/{file.name}" in meta[_DROPPED]:
            file.unlink()
    with suppress(OSError):  # someone has put a file there
        (checkpoint / OPTIMIZER).rmdir()


def require_optimizer_state(checkpoint: Path) -> None:
    if _DROPPED in read_json(checkpoint / META):
        raise UserError(
            f"{checkpoint} cannot be resumed: its optimizer state was dropped (checkpoint.keep_optimizer_states). "
            f"To start from its weights, choose another output_dir and set init_from.path={checkpoint}."
        )


def newest_whole(run: Path, may_set_aside: bool = True) -> Path | None:
    """The newest undamaged checkpoint. Newer ones are renamed, which frees their names and deletes nothing."""
    damaged: list[Path] = []
    for step in reversed(saved_steps(run)):
        checkpoint = checkpoint_path(run, step)
        fault = damage(checkpoint)
        if fault is None:
            require_optimizer_state(checkpoint)
            if may_set_aside:
                for bad in damaged:
                    set_aside(bad, "damaged")
            return checkpoint
        logger.warning("The checkpoint %s is damaged and is not used: %s.", checkpoint, fault)
        damaged.append(checkpoint)
    if damaged:
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or start again in another output_dir.")
    return None


def newest_scores(run: Path) -> dict[int, float | None]:
    """The scores in the newest checkpoint whose state is whole."""
    for step in reversed(saved_steps(run)):
        checkpoint = checkpoint_path(run, step)
        if not damage(checkpoint, STATE):
            return read_scores(read_json(checkpoint / STATE))
    return {}


def read_scores(state: dict[str, Any]) -> dict[int, float | None]:
    return {int(step): score for step, score in state[SCORES].items()}


def find_model_folder(name: str) -> Path:
    """The model folder that a model folder, a checkpoint or a run folder stands for."""
    path = Path(name)
    for folder in (path, path / MODEL, path / FINAL):
        if (folder / METADATA).is_file():
            return folder
    steps = saved_steps(path)
    if steps:
        preferred = ranked(steps, newest_scores(path)) or steps[-1:]
        return checkpoint_path(path, preferred[0]) / MODEL
    of_the_trainer = sorted(path.glob("checkpoint-[0-9]*"))
    if of_the_trainer:
        raise UserError(f"{name} is a run of transformers' Trainer. Name a checkpoint, such as {of_the_trainer[-1]}.")
    problem = "holds no model or checkpoint yet" if path.exists() else "does not exist"
    raise UserError(f"{name} {problem}. Name a model folder, a checkpoint or a run folder.")


def find_model(name: str) -> str:
    """As `find_model_folder`, but passes on a Hugging Face model's name or folder, and a `.nemo` file."""
    path = Path(name)
    is_on_the_hub = not path.parent.exists() and _HUB_NAME.fullmatch(name)
    if (
        is_on_the_hub
        or is_nemo_file(name)
        or any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    ):
        return name
    return str(find_model_folder(name))


def find_model_and_say_which(name: str) -> str:
    found = find_model(name)
    if Path(found).parent.parent == Path(name, CHECKPOINTS):
        which = "best" if ranked(saved_steps(Path(name)), newest_scores(Path(name))) else "newest"
        logger.info("%s has no final/, so its %s checkpoint is used: %s", name, which, Path(found).parent)
    return found


def copy_description(model_folder: Path, into: Path) -> list[Path]:
    """Copies all of a model folder but the weights and hidden files, and returns the copies."""
    copies = []
    for path in sorted(model_folder.rglob("[!.]*")):
        if path.is_file() and path.suffix != ".safetensors":
            copy = into / path.relative_to(model_folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            copies.append(copy)
    return copies


def find_source(path: str) -> Path:
    """The file of weights, or the model folder, that `init_from.path` stands for."""
    if Path(path).is_file():
        return Path(path).absolute()
    return find_model_folder(path).absolute()
