"""BRIDGE"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from asr_train import longform
from asr_train.run.prepare_model import as_started


def find_breaks(config: Any, run: Any, precision: str, checkpoint: Path | None, ranks: Any) -> None:  # BRIDGE
    start: Any = partial(as_started, replace(config, model=run.model.config), run.model, run.metadata)
    began_in = checkpoint.absolute().parent.parent if checkpoint else None
    folder = Path(config.output_dir)
    settings = longform.BreakSettings(config.data, config.train.max_steps, precision, run.retry_policy, folder, began_in)
    longform.find_breaks(run.sampler, start, ranks, settings)
