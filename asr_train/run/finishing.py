"""A run's result: writing it, knowing that it is there, and setting it aside when it no longer holds."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_train.checkpoint import layout
from asr_train.checkpoint.averaging import WeightedSum, write_model
from asr_train.checkpoint.states import restore_states
from asr_train.config.job import Job
from asr_train.config.settings import OF_THE_MACHINE, is_under
from asr_train.core.errors import UserError, some
from asr_train.models.store.card import scores_record
from asr_train.models.store.folder import read_verified
from asr_train.models.store.metadata import UnknownVersion, read_metadata
from asr_train.run.live_report import LiveReport
from asr_train.storage.files import read_rows
from asr_train.storage.run_files import FINAL, METRICS, saved_steps
from asr_train.storage.writing import holds_anything, set_aside
from asr_train.text.loading import load_tokenizer
from asr_train.training import outcome
from asr_train.training.loop import Trainer
from asr_train.training.progress import Progress
from asr_train.training.result import read_result, record_finish, record_state
from asr_train.training.selection import Choice

logger = logging.getLogger(__name__)

# What final/ is made from, besides the checkpoints.
_OF_THE_FINAL_MODEL = (
    "checkpoint.final",
    "checkpoint.start_share",
    "checkpoint.avg_nbest_model",
    "checkpoint.keep_nbest_models",
    "decoding",
    "model",
    "init_from",
)


def finished_step(job: Job) -> int | None:
    """The run's last step, if it has finished and the command asks for nothing else."""
    config = job.config
    folder = Path(job.config.output_dir)
    result = read_result(folder)
    if config.resume != "auto" or not (folder / FINAL).is_dir() or result.get("state", "finished") != "finished":
        return None
    changed = [key for key in job.changed if not is_under(key, OF_THE_MACHINE)]
    step = result.get("step") or max((row.get("step", 0) for row in read_rows(folder / METRICS)), default=0)
    if not saved_steps(folder):
        if changed:
            raise _cannot(f"go on with another {some(changed)}", folder)
        if _is_damaged(folder / FINAL):
            raise _cannot(f"make {folder / FINAL} again, which is damaged", folder)
        return step
    last = layout.checkpoint_path(folder, step)
    if layout.damage(last, layout.STATE):
        if changed or _is_damaged(folder / FINAL):
            return None
        return step
    progress = Progress()
    restore_states(last, {"progress": progress})
    # Only loading a teacher or reference shows whether it has moved or is another one.
    changes_the_model = any(is_under(key, [*_OF_THE_FINAL_MODEL, "objective"]) for key in changed)
    has_work = changes_the_model or not progress.has_reached_the_end(config.train)
    if has_work or _is_damaged(folder / FINAL):
        return None
    return step


def set_aside_outdated(job: Job, is_at_its_end: bool) -> None:
    """Sets aside a final/ that no longer holds, before the run changes any other file.

    A run `is_at_its_end` if it has no step to make, and keeps its checkpoints.
    """
    folder = Path(job.config.output_dir)
    final = folder / FINAL
    if holds_anything(final):
        if is_at_its_end and _is_damaged(final):
            logger.warning("%s is damaged, and is made again. It is now %s.", final, set_aside(final, "damaged"))
        elif not is_at_its_end or any(is_under(key, _OF_THE_FINAL_MODEL) for key in job.changed):
            logger.info("The run's earlier result is now %s.", set_aside(final))
    record_state(folder, "running")


def stands_finished(folder: Path) -> bool:
    """Whether the run has a result that still holds, since an outdated one has been set aside."""
    return holds_anything(folder / FINAL) and read_result(folder).get("state") == "finished"


def write_results(trainer: Trainer, choice: Choice | None, has_final: bool, report: LiveReport) -> None:
    """Writes final/, unless the run `has_final` from before, and then the report and result.json.

    `choice` is None for a run that stands finished. Only rank 0 calls it.
    """
    progress = trainer.progress
    folder = trainer.folder
    if progress.has_stalled(trainer.config):
        logger.info("Stopped early: %d validations brought no better score.", progress.validations_since_best)
    if progress.skipped_steps or progress.skipped_utterances:
        logger.warning(
            "Skipped in training: %d steps, %d utterances.", progress.skipped_steps, progress.skipped_utterances
        )
    step = progress.position.step
    result = read_result(folder)
    if choice:
        result = {"state": "finished", "step": step} | outcome.outcome_of(choice, trainer.history, progress)
    if choice and not has_final:
        _write_final(trainer, choice, result)
    else:
        logger.info("The run had already finished, at step %d. %s stays as it is.", step, folder / FINAL)
    if "final" in result:
        logger.info("%s", outcome.as_text(result))
    else:
        logger.info("Nothing was validated, so it is not known how good final/ is. `asr-train evaluate` can tell.")
    report.write_last(result)
    record_finish(folder, result)


def _write_final(trainer: Trainer, choice: Choice, result: dict[str, Any]) -> None:
    final = trainer.folder / FINAL
    if holds_anything(final):
        logger.warning("Something else has written %s, which is now %s.", final, set_aside(final))
    metadata = trainer.writer.run.metadata
    record = metadata.training | scores_record(result, trainer.history.decoding)
    weights = choice.chosen.weights
    write_model(trainer.folder, weights, replace(metadata, training=record), final)
    logger.info("Finished at step %d. final/ has %s.", result["step"], _in_words(weights))


def _in_words(weights: WeightedSum) -> str:
    trained = [str(step) for step in weights.steps if step]
    if not trained:
        return "the starting weights"
    words = f"the weights of step {trained[0]}"
    if len(trained) > 1:
        words = f"the average of steps {', '.join(trained)}"
    if weights.start_share:
        words += f", mixed with {weights.start_share:.0%} of the start so that it keeps what it knew"
    return words


def _cannot(what: str, folder: Path) -> UserError:
    return UserError(
        f"The run in {folder} has finished and its checkpoints are gone, so it cannot {what}. "
        f"Choose another output_dir; init_from.path={folder / FINAL} starts from this run's model."
    )


def _is_damaged(model: Path) -> bool:
    try:
        read_metadata(model)
        load_tokenizer(model)
        return not read_verified(model)
    except UnknownVersion:
        raise
    except UserError:
        return True
