"""Taking hold of a run folder, without harm to anything that is in it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from asr_train.checkpoint.resume import choose_checkpoint
from asr_train.core.errors import UserError, some
from asr_train.core.logs import log_to_file
from asr_train.engine.ranks import Ranks
from asr_train.models.store.metadata import METADATA
from asr_train.storage.files import locked
from asr_train.storage.run_files import LOCK, LOG, WRITTEN_AT_START, WRITTEN_IN_TRAINING, has_begun, owning_run
from asr_train.storage.writing import holds_anything, resolved, set_aside, writing
from asr_train.training.monitoring.watchdog import PeerFailed, clear_failure
from asr_train.training.result import record_failure, record_state

logger = logging.getLogger(__name__)


def lock(folder: Path, ranks: Ranks, stack: ExitStack) -> None:
    """Holds the folder until `stack` is closed. It changes no run that is there."""

    def take() -> None:
        with writing(f"output_dir={folder}"):
            require_unused_names(folder)
            folder.mkdir(parents=True, exist_ok=True)
            was_locked_before = (folder / LOCK).exists()
            try:
                stack.enter_context(locked(folder / LOCK, wait=False))
            except BlockingIOError:
                raise UserError(f"Another job is writing to {folder}. Stop it, or choose another output_dir.") from None
            if not (was_locked_before or has_begun(folder)) and _is_anothers_log(folder / LOG):
                logger.warning("%s is not ours, so it is now %s.", folder / LOG, set_aside(folder / LOG))

    ranks.on_main(take)
    if ranks.any(not (folder / LOCK).exists()):
        raise UserError(f"output_dir={folder} must be one folder that all machines share.")


def begin(folder: Path, resume: str, ranks: Ranks, stack: ExitStack) -> Path | None:
    """Starts the log and result.json, and returns the checkpoint to resume from."""

    def begin_on_main() -> Path | None:
        with writing(f"output_dir={folder}"):
            clear_failure(folder)
            log_to_file(folder / LOG, 0)
            stack.enter_context(_recording_a_bad_end(folder))
            checkpoint = choose_checkpoint(folder, resume)
            record_state(folder, "running")
            return checkpoint

    checkpoint = ranks.on_main(begin_on_main)
    if not ranks.is_main:
        log_to_file(folder / LOG, ranks.rank)
    return checkpoint


@contextmanager
def _recording_a_bad_end(folder: Path) -> Iterator[None]:
    """Records a stop or a failure. It ends after the checkpoint writer, so its step is the one on the disk."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        with suppress(UserError):
            record_state(folder, "stopped", cause=str(interrupt) or "SIGINT")
        raise
    except (UserError, PeerFailed) as error:
        record_failure(folder, str(error))
        raise
    except Exception as error:
        record_failure(folder, f"{type(error).__name__}: {error}")
        raise


def require_unused_names(folder: Path) -> None:
    """Refuses a folder in which a run would take the name of another's file. Other files may stay beside a run."""
    run = owning_run(resolved(folder))
    if run:
        raise UserError(f"output_dir={folder} is a part of the run in {run}. Choose another.")
    if (folder / METADATA).exists() and any(folder.glob("*.safetensors")):
        raise UserError(f"output_dir={folder} holds a model. Choose another, and start from it with init_from.path.")
    if has_begun(folder):
        return
    names = list(WRITTEN_IN_TRAINING)
    has_tried_before = (folder / LOCK).exists() and (folder / LOG).exists()
    if not has_tried_before:
        names += WRITTEN_AT_START
    taken = [name for name in names if holds_anything(folder / name)]
    if taken:
        raise UserError(
            f"output_dir={folder} holds {some(taken)}, which no run of ours has made, and which a run would replace. "
            "Choose another output_dir."
        )


def _is_anothers_log(path: Path) -> bool:
    """Whether the file holds anything. A shell may have just made an empty one for this command's own output."""
    return path.is_file() and path.stat().st_size > 0
