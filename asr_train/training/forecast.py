"""How much time and disk a run will take. A dry run and a real one measure it alike, on their first steps."""

import logging
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from asr_train.checkpoint import layout
from asr_train.checkpoint.writer import CheckpointWriter
from asr_train.core.errors import UserError
from asr_train.core.terminal import rough_time, size
from asr_train.data.holdout import sample_of
from asr_train.models.store.finished import opens_in_transformers
from asr_train.storage.run_files import CHECKPOINTS, saved_steps
from asr_train.training.loop import Trainer
from asr_train.training.progress import Intervals

logger = logging.getLogger(__name__)

_UNTIMED_STEPS = 2  # the first ones also take memory and choose kernels
_TIMED_SECONDS = 20
_FEWEST_TIMED = 5
_MOST_TIMED = 100
_VALIDATED_STEPS = 4  # a validation is timed on so many steps' audio


class DiskPlan(NamedTuple):
    """What a run's weights take, in bytes. The logs are not counted."""

    checkpoint: int
    at_the_end: int  # of checkpoints and final/
    peak: int

    def __str__(self) -> str:
        checkpoint, at_the_end, peak = map(size, self)
        return f"about {at_the_end} at the end and at most {peak}, with {checkpoint} a checkpoint"


class DiskEstimator:
    """Works out how much disk a run needs, and whether there is that much. Only rank 0 uses it."""

    def __init__(
        self,
        writer: CheckpointWriter,
        shapes: Mapping[str, torch.Size],
        intervals: Intervals,
        step: int,
        validates: bool,
        run: Path,
    ) -> None:
        """The run starts from `step`. In a dry run, `run` is the real folder, and not the writer's."""
        self.writer = writer
        self.shapes = shapes  # of all weights
        self.config = writer.config
        self.intervals = intervals
        self.step = step
        self.validates = validates
        self.run = run
        self.saved_before = len(saved_steps(run))
        self._stated: DiskPlan | None = None

    def require(self, seconds: float = 0.0) -> DiskPlan:
        """Says what the run needs, and refuses a disk with less.

        If the run's duration is given, timed checkpoints are counted too.
        """
        saves = self._saves(seconds)
        plan = self._plan(self.saved_before + saves)
        if plan == self._stated:
            return plan
        held = sum(_folder_bytes(layout.checkpoint_path(self.run, step)) for step in saved_steps(self.run))
        needed = plan.peak - held
        free = self._free_bytes()
        label = "Disk, with the saves of checkpoint.minutes" if self._stated else "Disk"
        logger.info("%s: %s; %s is free", label, plan, size(free))
        if self.config.check_space and saves and needed > free:
            raise UserError(
                f"The run may need another {size(needed)} in {self.run}, but only {size(free)} is free. Free some "
                "space, choose another output_dir, or keep less: checkpoint.keep_optimizer_states=1, or a lower "
                "checkpoint.keep_nbest_models. If the disk reports too little, set checkpoint.check_space=false."
            )
        self._stated = plan
        return plan

    def _free_bytes(self) -> int:
        checkpoints = self.run / CHECKPOINTS
        if checkpoints.is_dir():  # it may be a link to another disk
            return shutil.disk_usage(checkpoints).free
        return shutil.disk_usage(self.writer.run.folder).free

    def _saves(self, seconds: float) -> int:
        """The most saves that the run will make, apart from those that a stop brings."""
        last = self.intervals.total_steps
        saves: float = self.intervals.validations_after(self.step) if self.validates else 1
        if self.config.interval:
            saves += (last - 1) // self.config.interval - self.step // self.config.interval
        if self.config.minutes:
            saves += seconds / 60 / self.config.minutes
        return max(int(min(saves, last - self.step)), 0)

    def _plan(self, saves: int) -> DiskPlan:
        """`saves` counts the checkpoints that there are and that will be made."""
        weights = self._tensor_bytes(layout.MODEL) + _folder_bytes(self.writer.description)
        optimizer = self._tensor_bytes(layout.OPTIMIZER)
        final = weights + self._bytes_for_transformers()

        def checkpoints(count: int) -> int:
            with_optimizer = min(count, self.config.keep_optimizer_states or count)
            return count * weights + with_optimizer * optimizer

        # The newest is kept beside the best, and nothing is pruned until the next one is whole.
        most = self.config.keep_nbest_models + 1
        while_saving = checkpoints(min(saves - 1, most)) + weights + optimizer
        while_finishing = checkpoints(min(saves, most)) + final
        at_the_end = checkpoints(min(saves, self.config.keep_nbest_models)) + final
        return DiskPlan(weights + optimizer, at_the_end, max(while_saving, while_finishing))

    def _bytes_for_transformers(self) -> int:
        """What final/ has beyond a checkpoint's model: the weights that those leave out, and a second tokenizer."""
        if not opens_in_transformers(self.writer.run.model):
            return 0
        stored = self.writer.snapshots[layout.MODEL].state.shapes
        left_out = sum(shape.numel() for name, shape in self.shapes.items() if name not in stored)
        return left_out * torch.float32.itemsize + _folder_bytes(self.writer.description)

    def _tensor_bytes(self, name: str) -> int:
        state = self.writer.snapshots[name].state
        return sum(shape.numel() * state.dtypes[key].itemsize for key, shape in state.shapes.items())


class Times(NamedTuple):
    """In seconds."""

    step: float
    validation: float
    total: float  # of all steps and validations from where this job began

    def __str__(self) -> str:
        text = f"about {rough_time(self.total)}, with {rough_time(self.step)} a step"
        if self.validation:
            text += f" and {rough_time(self.validation)} a validation"
        return text


class TimeEstimator:
    """Works out a run's time from its first steps. It is made before them, and all ranks must make the same calls."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        first_step = trainer.progress.position.step
        self.steps = max(trainer.intervals.total_steps - first_step, 0)
        self.validations = trainer.intervals.validations_after(first_step) if trainer.validator.corpora else 0
        self.validates_first = trainer.progress.validation_due
        self.has_enough = False
        self._seconds: list[float] = []

    def add_step(self, seconds: float) -> None:
        self._seconds.append(seconds)
        timed = self._seconds[_UNTIMED_STEPS:]
        is_long = len(timed) >= _FEWEST_TIMED and sum(timed) > _TIMED_SECONDS
        is_many = len(timed) >= _MOST_TIMED or len(self._seconds) >= self.steps
        self.has_enough = self.trainer.engine.ranks.any(is_long or is_many)

    def times(self) -> Times | None:
        """The estimate, or None if the run is told to stop meanwhile."""
        validation = self._validation_seconds()
        if validation is None:
            return None
        step = fmean(self._seconds[_UNTIMED_STEPS:] or self._seconds)
        training = sum(self._seconds) + (self.steps - len(self._seconds)) * step
        validations = self.validations
        if validations > 1:  # the final choice validates their average
            validations += 1
        if self.validates_first:  # the start, and a mix with it
            validations += 2
        return Times(step, validation, training + validations * validation)

    def _validation_seconds(self) -> float | None:
        """The time of the run's latest validation. If there has been none, a sample of each set is timed."""
        trainer = self.trainer
        if trainer.validation_seconds is not None:
            return trainer.validation_seconds
        validator = trainer.validator
        whole_audio = sum(corpus.seconds for corpus in validator.corpora)
        if not whole_audio:
            return 0.0
        wanted_audio = _VALIDATED_STEPS * validator.batching.seconds * validator.batching.topology.micro_batches
        samples = [sample_of(corpus, wanted_audio * corpus.seconds / whole_audio) for corpus in validator.corpora]
        sampled_audio = sum(sample.seconds for sample in samples) or whole_audio
        started = time.monotonic()
        if trainer.validation(replace(validator, corpora=samples)) is None:
            return None
        return (time.monotonic() - started) * whole_audio / sampled_audio


def state_the_time(estimator: TimeEstimator, disk: DiskEstimator, step_seconds: float) -> None:
    """Follows a real run's steps, and says once how long it will take, and what disk its timed saves then need."""
    if estimator.has_enough:
        return
    estimator.add_step(step_seconds)
    if not estimator.has_enough:
        return
    times = estimator.times()
    if times:
        logger.info("Time: %s", times)
        estimator.trainer.engine.ranks.on_main(partial(disk.require, times.total))


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
