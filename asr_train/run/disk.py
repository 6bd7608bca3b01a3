"""How much disk a run needs, and whether there is that much."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from asr_train.checkpoint import layout
from asr_train.checkpoint.config import CheckpointConfig
from asr_train.checkpoint.states import TensorState
from asr_train.core.errors import UserError
from asr_train.core.run_files import CHECKPOINTS, saved_steps
from asr_train.core.terminal import size
from asr_train.training.pace import Pace

logger = logging.getLogger(__name__)


class DiskPlan(NamedTuple):
    """In bytes. A tokenizer and the logs take a few MB more."""

    checkpoint: int
    at_the_end: int  # of checkpoints and final/
    peak: int

    @classmethod
    def of(cls, config: CheckpointConfig, saves: int, tensors: Mapping[str, TensorState]) -> Self:
        """`saves` counts the checkpoints that there are and that will be made."""
        weights, optimizer = (
            sum(shape.numel() * tensors[name].dtypes[key].itemsize for key, shape in tensors[name].shapes.items())
            for name in (layout.MODEL, layout.OPTIMIZER)
        )

        def taken(kept: int, being_written: int = 0) -> int:
            return (kept + being_written) * weights + (
                min(kept, config.keep_optimizer_states or kept) + being_written
            ) * optimizer

        # The newest is kept beside the best, and nothing is pruned until the next one is whole.
        most = config.keep_nbest_models + 1
        end = taken(min(saves, config.keep_nbest_models)) + weights
        peak = max(taken(min(saves, most)) + weights, taken(min(saves - 1, most), being_written=1))
        return cls(weights + optimizer, end, peak)

    def __str__(self) -> str:
        checkpoint, at_the_end, peak = map(size, self)
        return f"about {at_the_end} at the end and at most {peak}, with {checkpoint} a checkpoint"


def saves_after(step: int, config: CheckpointConfig, pace: Pace, validates: bool) -> int:
    """At most, apart from those that the clock or a stop brings."""
    by_interval = (pace.total_steps - 1) // config.interval - step // config.interval if config.interval else 0
    return 0 if step >= pace.total_steps else by_interval + (pace.validations_after(step) if validates else 1)


def planned_disk(
    config: CheckpointConfig, saves: int, tensors: Mapping[str, TensorState], folder: Path, run: Path
) -> DiskPlan:
    """Says what `saves` more checkpoints need, and refuses a disk with less. In a dry run, `folder` is not `run`."""
    held = [layout.checkpoint_path(run, step) for step in saved_steps(run)]
    plan = DiskPlan.of(config, len(held) + saves, tensors)
    needed = plan.peak - sum(file.stat().st_size for each in held for file in each.glob("*/*.safetensors"))
    free = shutil.disk_usage(run / CHECKPOINTS if (run / CHECKPOINTS).is_dir() else folder).free  # it may be a link
    logger.info("Disk: %s; %s is free", plan, size(free))
    if config.check_space and saves and needed > free:
        raise UserError(
            f"The run may need another {size(needed)} in {run}, but only {size(free)} is free. Free some space, "
            "choose another output_dir, or keep less: checkpoint.keep_optimizer_states=1, or a lower "
            "checkpoint.keep_nbest_models. If the disk reports too little, set checkpoint.check_space=false."
        )
    return plan
