"""Taking hold of a run folder, and writing a finished run's results into it."""

import logging
from contextlib import ExitStack
from pathlib import Path

from asr_train.checkpoint import layout
from asr_train.checkpoint.averaging import average, best_whole_steps
from asr_train.checkpoint.resume import choose_checkpoint
from asr_train.core.errors import UserError
from asr_train.core.files import locked
from asr_train.core.logs import log_to_file
from asr_train.engine.ranks import Ranks
from asr_train.report.run_log import read_run
from asr_train.training.loop import Trainer
from asr_train.training.watchdog import clear_failure

logger = logging.getLogger(__name__)


def claim(folder: Path, resume: str, ranks: Ranks, stack: ExitStack) -> Path | None:
    """Locks the run folder, and returns the checkpoint to resume from."""
    outcome: Path | UserError | None = None
    if ranks.is_main:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock", wait=False))
            clear_failure(folder)
            log_to_file(folder / "train.log", 0)
            outcome = choose_checkpoint(folder, resume)
        except BlockingIOError:
            outcome = UserError(f"Another job is writing to {folder}. Stop it, or choose another output_dir.")
        except OSError as error:
            outcome = UserError(f"output_dir: cannot write to {folder}: {error.strerror}.")
        except UserError as error:
            outcome = error
    outcome = ranks.from_main(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    if ranks.any(not (folder / ".lock").exists()):
        raise UserError(f"output_dir={folder} must be one folder that all machines share.")
    if not ranks.is_main:
        log_to_file(folder / "train.log", ranks.rank)
    return outcome


def write_results(trainer: Trainer) -> None:
    """final/ and the report. Only rank 0 calls it."""
    progress, scores, folder = trainer.progress, trainer.scores.by_step, trainer.folder
    if trainer.stopped_early:
        logger.info("Stopped early: %d validations brought no better score.", progress.validations_since_best)
    if progress.skipped_steps or progress.skipped_utterances:
        logger.warning(
            "Skipped in training: %d steps, %d utterances.", progress.skipped_steps, progress.skipped_utterances
        )
    trainer.writer.prune(scores)
    steps = best_whole_steps(folder, scores, trainer.saving.avg_nbest_model)
    average(folder, steps, trainer.writer.run.metadata, folder / layout.FINAL)
    logger.info(
        "Finished at step %d. Averaged %d checkpoint(s), of steps %s.", progress.position.step, len(steps), steps
    )
    if trainer.config.report:
        from asr_train.report.page import render  # slow to import

        (folder / "report.html").write_text(render([read_run(str(folder))]), encoding="utf-8")
        logger.info("Report: %s", folder / "report.html")
