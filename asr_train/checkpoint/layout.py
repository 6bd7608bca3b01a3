"""Where a run's checkpoints lie, and whether one is whole."""

import errno
import logging
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from asr_train.checkpoint.retention import ranked
from asr_train.core.errors import UserError
from asr_train.models.store.metadata import METADATA, UnknownVersion, require_known_version
from asr_train.storage.files import checksum, read_json
from asr_train.storage.run_files import CHECKPOINTS, FINAL, saved_steps
from asr_train.storage.writing import resolved, set_aside, set_aside_from, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
SCORES = "scores"  # the state by which checkpoints are ranked: each validated step's score
META = "meta.json"
STATE = "state.json"
MODEL = "model"
OPTIMIZER = "optimizer"
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)
_DROPPED = "dropped"  # in meta.json: the optimizer's files, once they have been deleted


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09d}"


def is_of(run: Path, checkpoint: Path) -> bool:
    """Whether it is one of the run's present checkpoints."""
    return any(resolved(checkpoint) == resolved(checkpoint_path(run, step)) for step in saved_steps(run))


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
    """Deletes the files that it lists, and sets any others aside. A crash leaves no part of it under its name."""
    if damage(checkpoint, META):
        set_aside(checkpoint, "damaged")
        return
    meta = read_json(checkpoint / META)
    own = {META, *meta["files"], *meta.get(_DROPPED, ())}
    files = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if not path.is_dir()}
    if files <= own:
        shutil.rmtree(
            checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.{uuid.uuid4().hex[:8]}.removed")), True
        )
        return
    rest = set_aside(checkpoint, "pruned")
    for name in files & own:
        (rest / name).unlink()
    logger.warning("%s was pruned. The files that were added to it are in %s.", checkpoint, rest)


def drop_optimizer_state(checkpoint: Path) -> None:
    """meta.json is changed first, so a crash leaves the checkpoint whole, and the next call finishes the work."""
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
    """Damaged checkpoints that are newer are renamed, which frees their names and deletes nothing."""
    damaged: list[Path] = []
    for checkpoint in (checkpoint_path(run, step) for step in reversed(saved_steps(run))):
        fault = damage(checkpoint)
        if fault is None:
            require_optimizer_state(checkpoint)
            for bad in damaged if may_set_aside else ():
                set_aside(bad, "damaged")
            return checkpoint
        logger.warning("The checkpoint %s is damaged and is not used: %s.", checkpoint, fault)
        damaged.append(checkpoint)
    if damaged:
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or start again in another output_dir.")
    return None


def newest_scores(run: Path) -> dict[int, float | None]:
    """Those of the newest checkpoint whose state is whole."""
    checkpoints = (checkpoint_path(run, step) for step in reversed(saved_steps(run)))
    return next((read_scores(read_json(each / STATE)) for each in checkpoints if not damage(each, STATE)), {})


def read_scores(state: dict[str, Any]) -> dict[int, float | None]:
    return {int(step): score for step, score in state[SCORES].items()}


def find_model_folder(name: str) -> Path:
    """From a model folder, a checkpoint or a run folder."""
    path = Path(name)
    for folder in (path, path / MODEL, path / FINAL):
        if (folder / METADATA).is_file():
            return folder
    steps = saved_steps(path)
    if steps:
        return checkpoint_path(path, (ranked(steps, newest_scores(path)) or steps[-1:])[0]) / MODEL
    problem = "holds no model or checkpoint yet" if path.exists() else "does not exist"
    raise UserError(f"{name} {problem}. Name a model folder, a checkpoint or a run folder.")


def find_model(name: str) -> str:
    """As `find_model_folder`, but passes on a Hugging Face model's name or folder."""
    path = Path(name)
    is_theirs = (path / "config.json").is_file() or (
        not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name)
    )
    if is_theirs:
        return name
    return str(find_model_folder(name))


def find_model_and_say_which(name: str) -> str:
    found = find_model(name)
    if Path(found).parent.parent == Path(name, CHECKPOINTS):
        which = "best" if ranked(saved_steps(Path(name)), newest_scores(Path(name))) else "newest"
        logger.info("%s has no final/, so its %s checkpoint is used: %s", name, which, Path(found).parent)
    return found


def earlier_places(name: str) -> list[str]:
    """`name`, and then every place where the model that it once stood for may be now."""
    path = Path(name).absolute()
    checkpoints = [checkpoint_path(path, step) for step in saved_steps(path)]
    return [name, *map(str, [*set_aside_from(path), *set_aside_from(path / FINAL), *checkpoints])]


def copy_description(model_folder: Path, into: Path) -> list[Path]:
    """Copies all but the weights and hidden files, and returns the copies."""
    copies = []
    for path in sorted(model_folder.rglob("[!.]*")):
        if path.is_file() and path.suffix != ".safetensors":
            copies.append(into / path.relative_to(model_folder))
            copies[-1].parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copies[-1])
    return copies
