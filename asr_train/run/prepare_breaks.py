"""BRIDGE"""

from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from asr_train import longform
from asr_train.checkpoint.start import StartingPoint


def find_breaks(config: Any, run: Any, precision: str, checkpoint: Path | None, ranks: Any) -> None:  # BRIDGE
    as_started = import_module("asr_train.run.prepare_model").as_started
    learnt = replace(config, model=run.model.config)
    build = partial(as_started, learnt, run.model, run.metadata, lambda model, _: model)
    start = StartingPoint(build, "init_from.path", {})
    began_in = checkpoint.absolute().parent.parent if checkpoint else None
    folder = Path(config.output_dir)
    settings = longform.BreakSettings(
        config.data, config.train.max_steps, precision, run.retry_policy, folder, began_in
    )
    longform.find_breaks(run.sampler, start, ranks, settings)
