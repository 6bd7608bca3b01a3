"""How much disk a run needs, and whether there is that much."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from asr_train.checkpoint import layout
from asr_train.checkpoint.config import CheckpointConfig
from asr_train.checkpoint.states import TensorState
from asr_train.core.errors import UserError
from asr_train.core.terminal import size
from asr_train.storage.run_files import CHECKPOINTS, saved_steps
from asr_train.training.intervals import Intervals

logger = logging.getLogger(__name__)


class DiskPlan(NamedTuple):
    """In bytes, without the logs."""

    checkpoint: int
    at_the_end: int  # of checkpoints and final/
    peak: int

    def __str__(self) -> str:
        checkpoint, at_the_end, peak = map(size, self)
        return f"about {at_the_end} at the end and at most {peak}, with {checkpoint} a checkpoint"


@dataclass
class Disk:
    config: CheckpointConfig
    tensors: Mapping[str, TensorState]
    write_description: Callable[[Path], None]  # the tokenizer and the settings that lie beside each copy of the weights
    intervals: Intervals
    step: int  # that the run starts from
    validates: bool
    run: Path
    folder: Path  # that is written to, which in a dry run is not `run`
    _said: DiskPlan | None = None

    def require(self, seconds: float = 0.0) -> DiskPlan:
        """Says what the run needs, and refuses a disk with less. The clock adds saves, if `seconds` are known."""
        held = [layout.checkpoint_path(self.run, step) for step in saved_steps(self.run)]
        saves = self._saves(seconds)
        plan = self._plan(len(held) + saves)
        checkpoints = self.run / CHECKPOINTS
        if plan == self._said:
            return plan
        needed = plan.peak - sum(map(_folder_bytes, held))
        free = shutil.disk_usage(checkpoints if checkpoints.is_dir() else self.folder).free  # it may be a link
        label = "Disk, with the saves of checkpoint.minutes" if self._said else "Disk"
        logger.info("%s: %s; %s is free", label, plan, size(free))
        if self.config.check_space and saves and needed > free:
            raise UserError(
                f"The run may need another {size(needed)} in {self.run}, but only {size(free)} is free. Free some "
                "space, choose another output_dir, or keep less: checkpoint.keep_optimizer_states=1, or a lower "
                "checkpoint.keep_nbest_models. If the disk reports too little, set checkpoint.check_space=false."
            )
        self._said = plan
        return plan

    def _saves(self, seconds: float) -> int:
        """At most, apart from those that a stop brings."""
        interval = self.config.interval
        minutes = self.config.minutes
        last = self.intervals.total_steps
        by_interval = (last - 1) // interval - self.step // interval if interval else 0
        by_clock = seconds / 60 / minutes if minutes else 0
        others = self.intervals.validations_after(self.step) if self.validates else 1
        return max(int(min(by_interval + by_clock + others, last - self.step)), 0)

    def _plan(self, saves: int) -> DiskPlan:
        """`saves` counts the checkpoints that there are and that will be made."""
        weights = _bytes(self.tensors[layout.MODEL]) + self._description_bytes
        optimizer = _bytes(self.tensors[layout.OPTIMIZER])

        def taken(kept: int, being_written: int = 0) -> int:
            with_optimizer = min(kept, self.config.keep_optimizer_states or kept)
            return (kept + being_written) * weights + (with_optimizer + being_written) * optimizer

        # The newest is kept beside the best, and nothing is pruned until the next one is whole.
        most = self.config.keep_nbest_models + 1
        end = taken(min(saves, self.config.keep_nbest_models)) + weights
        peak = max(taken(min(saves, most)) + weights, taken(min(saves - 1, most), being_written=1))
        return DiskPlan(weights + optimizer, end, peak)

    @cached_property
    def _description_bytes(self) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            self.write_description(Path(scratch))
            return _folder_bytes(Path(scratch))


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _bytes(state: TensorState) -> int:
    return sum(shape.numel() * state.dtypes[key].itemsize for key, shape in state.shapes.items())
