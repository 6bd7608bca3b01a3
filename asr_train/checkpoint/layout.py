"""Where a run's checkpoints lie, and whether one is whole."""

import logging
import re
from pathlib import Path
from typing import Any

from asr_train.checkpoint.retention import ranked
from asr_train.core.errors import UserError
from asr_train.core.files import checksum, read_json, set_aside
from asr_train.models.folder import METADATA, UnknownVersion, require_known_version

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
SCORES = "scores"  # the state by which checkpoints are ranked: each validated step's score
META, STATE, CONFIG, MODEL, OPTIMIZER = "meta.json", "state.json", "config.yaml", "model", "optimizer"
CHECKPOINTS, FINAL = "checkpoints", "final"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:09d}"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{9,})", path.name) for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def describe_files(folder: Path, files: list[Path]) -> dict[str, dict[str, int]]:
    return {str(file.relative_to(folder)): {"size": file.stat().st_size, "crc32": checksum(file)} for file in files}


def damage(checkpoint: Path, part: str = "") -> str | None:
    """What is wrong with a checkpoint, or with one of its folders, if anything."""
    try:
        meta = read_json(checkpoint / META)
        require_known_version(meta, checkpoint / META, FORMAT_VERSION)
        for name, expected in meta["files"].items():
            if name.startswith(part) and describe_files(checkpoint, [checkpoint / name]) != {name: expected}:
                return f"{name} is not as it was written"
    except UnknownVersion:
        raise
    except (UserError, OSError, KeyError) as error:
        return str(error)
    return None


def newest_whole(run: Path) -> Path | None:
    """Damaged checkpoints that are newer are renamed, which frees their names and deletes nothing."""
    damaged: list[Path] = []
    for checkpoint in (checkpoint_path(run, step) for step in reversed(saved_steps(run))):
        if (fault := damage(checkpoint)) is None:
            for bad in damaged:
                set_aside(bad, "damaged")
            return checkpoint
        logger.warning("The checkpoint %s is damaged and is not used: %s.", checkpoint, fault)
        damaged.append(checkpoint)
    if damaged:
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or start again in another output_dir.")
    return None


def read_scores(state: dict[str, Any]) -> dict[int, float | None]:
    return {int(step): score for step, score in state[SCORES].items()}


def find_model_folder(name: str) -> Path:
    """From a model folder, a checkpoint or a run folder."""
    path = Path(name)
    for folder in (path, path / MODEL, path / FINAL):
        if (folder / METADATA).is_file():
            return folder
    if steps := saved_steps(path):
        scores = read_scores(read_json(checkpoint_path(path, steps[-1]) / STATE))
        return checkpoint_path(path, (ranked(steps, scores) or steps[-1:])[0]) / MODEL
    problem = "holds no model or checkpoint yet" if path.exists() else "does not exist"
    raise UserError(f"{name} {problem}. Name a model folder, a checkpoint or a run folder.")


def find_model(name: str) -> str:
    """As `find_model_folder`, but passes on a Hugging Face model's name or folder."""
    path = Path(name)
    is_theirs = (path / "config.json").is_file() or (
        not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name)
    )
    return name if is_theirs else str(find_model_folder(name))


def files_beside_weights(model_folder: Path) -> list[Path]:
    """Leaves out hidden files, which another rank is still writing."""
    paths = sorted(path for path in model_folder.rglob("*") if not path.name.startswith("."))
    return [path for path in paths if path.is_file() and path.suffix != ".safetensors"]
