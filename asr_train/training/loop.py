"""The loop around the step: when to log, validate, save and stop."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial

import torch
from torch import Tensor

from asr_train.checkpoint.retention import ranked
from asr_train.checkpoint.writer import CheckpointWriter
from asr_train.core.errors import some
from asr_train.data.loader import Work
from asr_train.engine.base import Engine
from asr_train.engine.memory import peak_bytes
from asr_train.objectives.contract import Objective
from asr_train.training.accounts import Accounts, Tallies
from asr_train.training.config import TrainConfig
from asr_train.training.housekeeping import manual_garbage_collection, profiled
from asr_train.training.interrupts import StopRequests
from asr_train.training.journal import finite
from asr_train.training.memory import accumulate_within_memory
from asr_train.training.reporter import Reporter
from asr_train.training.schedule import ScheduleConfig
from asr_train.training.state import RunState, Window
from asr_train.training.step import accumulate
from asr_train.training.validation import Validator
from asr_train.training.watchdog import Watchdog


class _Stop(Exception):
    pass


@dataclass
class Trainer:
    config: TrainConfig
    schedule: ScheduleConfig
    accounts: Accounts
    engine: Engine
    objective: Objective
    validator: Validator
    writer: CheckpointWriter
    reporter: Reporter
    stop: StopRequests
    watchdog: Watchdog
    state: RunState
    _tallies: Tallies = field(init=False)
    _stopping: bool = False
    _last_save: float = field(default_factory=time.monotonic)

    @property
    def finished(self) -> bool:
        config, position = self.config, self.state.position
        return (
            position.step >= (config.max_steps or math.inf)
            or position.epoch >= (config.epoch_limit or math.inf)
            or self.state.validations_since_best >= (config.early_stopping_patience or math.inf)
        )

    def run(self, works: Iterator[Work]) -> bool:
        """Returns whether the run is complete; if not, it was asked to stop. Either way its last step is saved."""
        with manual_garbage_collection():
            if self.state.validation_due:
                self._validate()
            while not (self.finished or self._stopping):
                step = self.state.position.step + 1
                tracing = step in self.config.profile_steps
                with profiled(self.writer.run.folder, step, self.engine.ranks.rank) if tracing else nullcontext():
                    if not self._train_step(works):
                        break
                is_among_best = self.state.validation_due and self._validate()
                interval = self.writer.config.interval
                if is_among_best or self._tallies.timed_saves or (interval and step % interval == 0):
                    self._save()
                self.writer.raise_if_failed()
                if step % self.config.gc_interval == 0:
                    gc.collect()
                self._expect_step()
        self._save()
        self.writer.drain()
        self.engine.ranks.barrier()  # no rank leaves, and so has the others ended, before the checkpoint is whole
        return self.finished and not self.state.validation_due

    def _train_step(self, works: Iterator[Work]) -> bool:
        """Returns false, with nothing changed, if the ranks learn at its start that they are to stop."""
        config, state, engine = self.config, self.state, self.engine
        started = time.monotonic()
        work = next(works)
        state.window.data_wait_seconds += time.monotonic() - started
        lr = engine.setup.config.optim.lr * self.schedule.factor(work.step, self.reporter.total_steps)
        try:
            compute = partial(
                accumulate,
                engine,
                self.objective,
                corpora=len(self.accounts.sampler.corpora),
                add_up=partial(self._add_up, work),
            )
            losses = accumulate_within_memory(engine, compute, work.batches)
        except _Stop:
            return False
        except Exception as error:
            error.add_note(f"In step {work.step}, on rank {engine.ranks.rank}, with: {some(work.ids, 50)}")
            raise
        if config.barrier:
            engine.ranks.barrier()
        update = engine.update(lr, work.step)
        self.accounts.for_data(work, self._tallies)
        self.accounts.for_update(work, losses, update)
        epoch = state.position.epoch
        state.position.advance(work.ends_epoch)
        state.window.seconds += time.monotonic() - started
        if work.step % config.log_interval == 0 or self.finished:
            self.reporter.log_step(state, epoch, losses.over(engine.ranks), lr, update, peak_bytes(engine.ranks.device))
            state.window = Window()
        self.reporter.step(state)
        scheduled = work.step % config.validate_interval == 0 if config.validate_interval else work.ends_epoch
        state.validation_due = bool(self.validator.corpora) and (scheduled or self.finished)
        return True

    def _add_up(self, work: Work, counts: Tensor) -> Tensor:
        """The step's one collective beside its gradients and barrier: the loss's counts, the tallies and the flags."""
        ranks, minutes = self.engine.ranks, self.writer.config.minutes
        timed_save = bool(ranks.is_main and minutes and time.monotonic() - self._last_save > 60 * minutes)
        own = Tallies.of(work, self.stop.reason is not None, timed_save)
        summed = ranks.sum(torch.cat([counts.flatten(), counts.new_tensor(own)]))
        self._tallies = Tallies(*map(round, summed[counts.numel() :].tolist()))
        self._stopping = bool(self._tallies.stops)
        if self._stopping and work.step > self.reporter.first_step + 1:  # every start makes at least one step
            raise _Stop
        return summed[: counts.numel()].view_as(counts)

    def _validate(self) -> bool:
        """Returns whether this step is among the best, and so must be saved whatever the interval."""
        state, config = self.state, self.writer.config
        rows = self.validator.run(self._interrupted)
        if rows is None:
            return False
        step = state.position.step
        self.reporter.log_validation(step, max(state.position.epoch - (state.position.step_in_epoch == 0), 0), rows)
        state.validation_due = False
        if not step:  # the starting weights are not the run's result
            return False
        ranking = next(row for row in rows if config.valid_set in (None, row["set"]))
        state.record_score(finite(ranking[config.metric]))
        return step in ranked(state.scores_by_step, state.scores_by_step)[: config.keep_nbest_models]

    def _interrupted(self) -> bool:
        self._expect_step("validation")
        self._stopping = self.engine.ranks.any(self.stop.reason is not None)
        return self._stopping

    def _save(self) -> None:
        self.watchdog.expect("a save", self.config.save_timeout_seconds, "train.save_timeout_seconds")
        engine, state = self.engine, self.state
        state.optimizer_steps, state.loss_scale = engine.updates, engine.scaler.state if engine.scaler else None
        parts = engine.ranks.gather(self.objective.state_dict())
        state.objective = {key: value for part in parts for key, value in part.items()}
        if state.position.step != self.writer.last_saved:
            self.reporter.log_save(state.position.step)
        self.writer.save(state.position.step, asdict(state))
        engine.ranks.barrier()  # a rank that waited for its disk must not seem hung to the others in the next step
        self._last_save = time.monotonic()

    def _expect_step(self, activity: str = "a step") -> None:
        self.watchdog.expect(activity, self.config.step_timeout_seconds, "train.step_timeout_seconds")
