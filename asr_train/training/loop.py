"""The loop around the step: when to log, validate, save and stop."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from asr_train.checkpoint.config import CheckpointConfig
from asr_train.checkpoint.layout import ranked
from asr_train.checkpoint.writer import CheckpointWriter
from asr_train.core.batch import Batch
from asr_train.core.errors import some
from asr_train.data.sampling.requests import StepBatch
from asr_train.engine.base import Engine
from asr_train.engine.heap import HeapTrimmer
from asr_train.engine.memory import peak_bytes
from asr_train.objectives.contract import Objective
from asr_train.optim.schedule import Schedule
from asr_train.scoring.verdict import ranking_score
from asr_train.training.config import TrainConfig
from asr_train.training.memory import accumulate_within_memory
from asr_train.training.monitoring.advice import BLANK_STEPS, Advice
from asr_train.training.monitoring.profiling import manual_garbage_collection, profiled
from asr_train.training.monitoring.reporter import Reporter
from asr_train.training.monitoring.watchdog import Watchdog
from asr_train.training.progress import Intervals, Progress, StepTotals, ValidationScores
from asr_train.training.skips import SkipTracker, Tallies
from asr_train.training.step import Losses, accumulate, prepare_step
from asr_train.training.stopping import StopRequest
from asr_train.training.validation import Validation, ValidationHistory, Validator


@dataclass
class Trainer:
    folder: Path
    config: TrainConfig
    saving: CheckpointConfig
    schedule: Schedule
    intervals: Intervals
    corpora: int  # how many there are to train on
    engine: Engine
    objective: Objective
    validator: Validator
    skips: SkipTracker
    writer: CheckpointWriter
    reporter: Reporter
    stop: StopRequest
    watchdog: Watchdog
    progress: Progress
    scores: ValidationScores
    history: ValidationHistory
    advice: Advice
    validation_seconds: float | None = None  # that the latest whole validation took
    _tallies: Tallies = field(init=False)  # of the latest step, over all ranks
    _stopping: bool = False
    _has_stepped: bool = False
    _last_save: float = field(default_factory=time.monotonic)

    @property
    def finished(self) -> bool:
        return self.progress.has_reached_the_end(self.config)

    def run(self, steps: Iterator[StepBatch], after_step: Callable[[float], None] | None = None) -> bool:
        """Trains until the run is complete or must stop, saves its last step, and returns whether it is complete.

        `after_step` is called on all ranks with each step's seconds, once that step is validated and saved.
        """
        heap = HeapTrimmer()
        with manual_garbage_collection():
            if self.progress.validation_due:
                self._validate_at_the_start()
            self.reporter.start_clock()
            while not (self.finished or self._stopping):
                step = self.progress.position.step + 1
                started = time.monotonic()
                if not self._train_step_or_trace_it(step, steps):
                    break
                seconds = time.monotonic() - started
                is_among_best = self.progress.validation_due and self._validate()
                interval = self.saving.interval
                if is_among_best or self._tallies.timed_saves or (interval and step % interval == 0):
                    self.save()
                self.writer.raise_if_failed()
                if after_step and not (self.finished or self._stopping):
                    after_step(seconds)
                if step % self.config.gc_interval == 0:
                    gc.collect()
                heap.after_step()
                self.expect_step()
        self.save()
        self.writer.drain()
        self.engine.ranks.barrier()  # a launcher ends all ranks when one leaves, so none may before the save is whole
        return self.finished and not self.progress.validation_due

    def _train_step_or_trace_it(self, step: int, steps: Iterator[StepBatch]) -> bool:
        if step not in self.config.profile_steps:
            return self.train_step(steps)
        with profiled(self.folder, step, self.engine.ranks.rank, self.stop):
            return self.train_step(steps)

    def train_step(self, steps: Iterator[StepBatch]) -> bool:
        """Makes one step. Returns false, with nothing changed, if the ranks learn at its start that they must stop."""
        config = self.config
        progress = self.progress
        engine = self.engine
        started = time.monotonic()
        loaded = None
        with self.stop.deferring_errors():
            loaded = next(steps)
        if loaded is None:
            return self._stop_without_data()
        progress.window.data_wait_seconds += time.monotonic() - started
        try:
            losses = accumulate_within_memory(engine, partial(self._accumulate_unless_stopping, loaded), loaded.batches)
        except Exception as error:
            error.add_note(f"In step {loaded.step}, on rank {engine.ranks.rank}, with: {some(loaded.ids, 50)}")
            raise
        if losses is None:
            return False
        if config.barrier:
            engine.ranks.barrier()
        lr = self.schedule.rate(loaded.step)
        update = engine.update(lr)
        self.skips.count_data(loaded, self._tallies)
        self.skips.count_update(loaded, losses, update)
        epoch = progress.position.epoch
        self._has_stepped = True
        progress.position.advance(loaded.ends_epoch)
        progress.window.seconds += time.monotonic() - started
        if loaded.step % self.intervals.log_interval == 0 or self.finished:
            losses = losses.over(engine.ranks)
            with self.stop.deferring_errors():
                self.reporter.log_step(progress, epoch, losses, lr, update, peak_bytes(engine.ranks.device))
            if engine.ranks.is_main:
                self.advice.on_loss(loaded.step, losses.total())
            progress.window = StepTotals()
        self.reporter.step(progress)
        scheduled = self.intervals.validates(loaded.step, loaded.ends_epoch)
        progress.validation_due = bool(self.validator.corpora) and (scheduled or self.finished)
        return True

    def _stop_without_data(self) -> bool:
        """Meets the other ranks where they start the step, and so tells them."""
        nothing = StepBatch([Batch.of([], [])], [], 0, False)
        untouched = self.objective.state_dict()
        self._accumulate_unless_stopping(nothing, nothing.batches, without_data=True)
        self.objective.load_state_dict(untouched)
        return False

    def _accumulate_unless_stopping(
        self, loaded: StepBatch, batches: Sequence[Batch], without_data: bool = False
    ) -> Losses | None:
        """Computes the step's gradient, unless a rank is to stop.

        The flags travel with the loss's counts, so all ranks agree on them without a collective of their own.
        """
        minutes = self.saving.minutes
        timed_save = bool(self.engine.ranks.is_main and minutes and time.monotonic() - self._last_save > 60 * minutes)
        own = Tallies.of(loaded, self.stop.reason is not None, timed_save, without_data)
        step = prepare_step(self.engine, self.objective, batches, self.corpora, own)
        self._tallies = Tallies(*step.tallies)
        self._stopping = bool(self._tallies.stops)
        if self._tallies.without_data or (self._stopping and self._has_stepped):  # a start makes a step if it can
            return None
        return accumulate(self.engine, self.objective, step)

    def _validate_at_the_start(self) -> None:
        """Validates the starting weights, or a checkpoint that lacks its score since a validation was broken off."""
        is_among_best = self._validate()
        step = self.progress.position.step
        if step == self.writer.last_saved and not self.progress.validation_due:
            self._log_save(step)
            self.writer.update_state(step)
        elif is_among_best:
            self.save()

    def _validate(self) -> bool:
        """Validates, and returns whether this step is among the best, and so must be saved whatever the interval."""
        progress = self.progress
        scores = self.scores
        started = time.monotonic()
        validation = self.validation()
        if validation is None:
            return False
        self.validation_seconds = time.monotonic() - started
        step = progress.position.step
        with self.stop.deferring_errors():
            self.reporter.log_validation(step, progress.epoch_of_last_step, validation)
        progress.validation_due = False
        if step:
            improved = scores.record(step, ranking_score(validation.ranking.row, self.saving.metric))
            progress.validations_since_best = 0 if improved else progress.validations_since_best + 1
            self.history.note(step, validation, ranked(scores.by_step, scores.by_step))
        else:  # the starting weights have no checkpoint to rank, and are weighed at the end
            self.history.note_start(validation)
        if self.engine.ranks.is_main:
            is_warm = step > max(self.schedule.config.warmup(self.intervals.total_steps), BLANK_STEPS) or self.finished
            self.advice.on_validation(
                step, validation.ranking, not progress.validations_since_best, is_warm, self.finished
            )
        return step in ranked(scores.by_step, scores.by_step)[: self.saving.keep_nbest_models]

    def validation(self, validator: Validator | None = None) -> Validation | None:
        """Validates the engine's present weights, and records nothing. The result is None if the run is to stop."""
        self.expect_step("validation")
        return (validator or self.validator).run(self._interrupted, self.stop)

    def _interrupted(self) -> bool:
        self.expect_step("validation")
        self._stopping = self.engine.ranks.any(self.stop.reason is not None)
        return self._stopping

    def save(self) -> None:
        self.watchdog.expect("a save", self.config.save_timeout_seconds, "train.save_timeout_seconds")
        step = self.progress.position.step
        if step != self.writer.last_saved:
            self._log_save(step)
        self.writer.save(step)
        self.engine.ranks.barrier()  # a rank that waited for its disk must not seem hung to the others in the next step
        self._last_save = time.monotonic()

    def _log_save(self, step: int) -> None:
        with self.stop.deferring_errors():  # a log that cannot be written must not cost the checkpoint
            self.reporter.log_save(step)

    def expect_average(self) -> None:
        """Allows the final average a save's time for each checkpoint whose weights it reads."""
        seconds = self.config.save_timeout_seconds
        averaged = min(self.saving.avg_nbest_model, max(self.progress.position.step, 1))
        self.watchdog.expect("the final average", seconds, "train.save_timeout_seconds", averaged)

    def expect_step(self, activity: str = "a step") -> None:
        self.watchdog.expect(activity, self.config.step_timeout_seconds, "train.step_timeout_seconds")
