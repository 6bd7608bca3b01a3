"""Keeps count of what each step used and skipped, and ends a run that skips too much."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import Reason
from asr_train.data.index.cache import invalidate
from asr_train.data.sampling.requests import StepBatch
from asr_train.data.sampling.sampler import Sampler
from asr_train.engine.base import Update
from asr_train.engine.ranks import Ranks
from asr_train.training.monitoring.reporter import Reporter
from asr_train.training.progress import Progress
from asr_train.training.step import Losses

logger = logging.getLogger(__name__)


class Tallies(NamedTuple):
    """The counts and flags of a step: first this rank's, then summed over all."""

    utterances: int
    samples: int
    padded_samples: int
    skipped: int
    stops: int
    timed_saves: int
    without_data: int  # ranks that could not load their part

    @staticmethod
    def of(loaded: StepBatch, stop: bool, timed_save: bool, without_data: bool) -> "Tallies":
        rows = [[row for row in batch.rows if row.weight] for batch in loaded.batches]
        padded = sum(len(each) * max((row.samples for row in each), default=0) for each in rows)
        utterances = sum(len(row.ids) for each in rows for row in each)
        samples = sum(row.corpus_samples for each in rows for row in each)
        return Tallies(utterances, samples, padded, len(loaded.skipped), stop, timed_save, without_data)


@dataclass(frozen=True)
class SkipTracker:
    """Adds each step to the run's progress. All ranks must make the same calls."""

    state: Progress
    ranks: Ranks
    sampler: Sampler
    reporter: Reporter
    max_skipped_share: float
    max_nonfinite_steps: int

    def count_data(self, loaded: StepBatch, tallies: Tallies) -> None:
        state = self.state
        state.window.utterances += tallies.utterances
        state.window.samples += tallies.samples
        state.window.padded_samples += tallies.padded_samples
        if tallies.skipped:
            self._count_skipped(loaded)
        if loaded.ends_epoch:
            state.skipped_in_epoch = 0
            state.skipped_seconds_in_epoch = 0.0

    def _count_skipped(self, loaded: StepBatch) -> None:
        state = self.state
        problems = sorted(problem for part in self.ranks.gather(loaded.skipped) for problem in part)
        self.reporter.log_skipped(loaded.step, problems, first=not state.skipped_utterances)
        problems = [problem for problem in problems if problem.unusable]
        state.skipped_utterances += len(problems)
        state.skipped_in_epoch += len(problems)
        state.skipped_seconds_in_epoch += sum(problem.seconds for problem in problems)
        if any(problem.reason is Reason.AUDIO_CHANGED for problem in problems):
            for corpus in self.sampler.corpora:
                invalidate(corpus.index)
        clips = sum(self.sampler.quotas)
        of_hours = state.skipped_seconds_in_epoch / sum(corpus.seconds for corpus in self.sampler.corpora)
        if problems and max(state.skipped_in_epoch / clips, min(of_hours, 1)) > self.max_skipped_share:
            raise UserError(
                f"{state.skipped_in_epoch} of this epoch's {clips} utterances and {of_hours:.0%} of its hours were "
                f"skipped, more than data.max_skipped_share={self.max_skipped_share:g}; the last is {problems[-1].id} "
                f"({problems[-1].reason}). skipped.jsonl names them. Mend them, or raise the setting."
            )

    def count_update(self, loaded: StepBatch, losses: Losses, update: Update) -> None:
        state = self.state
        if update.applied:
            state.nonfinite_steps_in_a_row = 0
            return
        state.skipped_steps += 1
        if update.scale_can_fall and math.isfinite(losses.over(self.ranks).total()):
            logger.debug("Step %d overflowed at a loss scale of %g and was skipped.", loaded.step, update.loss_scale)
            return
        state.nonfinite_steps_in_a_row += 1
        ids = some([key for part in self.ranks.gather(loaded.ids) for key in part], 50)
        if state.nonfinite_steps_in_a_row >= self.max_nonfinite_steps:
            raise UserError(
                f"{state.nonfinite_steps_in_a_row} steps in a row had a loss or gradient that is not finite "
                f"(train.max_nonfinite_steps). The last, step {loaded.step}, held: {ids}. The checkpoints are intact. "
                "Check those utterances, lower optim.lr, or use bf16 or fp32 in place of fp16."
            )
        if self.ranks.is_main:
            logger.warning("Step %d was skipped: its loss or gradient is not finite. It held: %s", loaded.step, ids)
